//! The second phase: what a site checks before it masks its reply for a list of tickets.

use std::collections::HashSet;

use redpoll_sys::text;
use serde::{Deserialize, Serialize};

use super::peers::Peers;
use super::rules::SiteRule;
use super::ticket::{HeldTicket, Ticket};
use crate::bytes::Digest;
use crate::error::Result;
use crate::hashing::FieldHasher;

/// The tickets of the sites in one sum, in the byte order of their names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TicketList(pub Vec<Ticket>);

impl TicketList {
    /// What all masks for this list are bound to.
    pub fn digest(&self) -> Digest {
        self.0
            .iter()
            .fold(FieldHasher::new("list"), |hasher, it| hasher.bytes(it.digest()))
            .digest()
    }

    /// The sites' names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|ticket| ticket.claims.name.as_str())
    }
}

impl HeldTicket {
    /// Fails unless the site may mask for `list`, given the `known` keys. If the ticket's floor has no
    /// peers, those are the keys that the site has pinned, and any other name may have any key.
    pub(super) fn check(&self, list: &TicketList, known: &Peers) -> Result<()> {
        let (tickets, own, terms) = (&list.0, &self.ticket.claims, self.terms);
        SiteRule::ListSize.enforce((terms.min..=terms.group).contains(&tickets.len()), || {
            format!(
                "the list has {} sites, and the terms allow {} to {}",
                tickets.len(),
                terms.min,
                terms.group
            )
        })?;
        SiteRule::DistinctNames.enforce(list.names().is_sorted_by(|a, b| a < b), || {
            "the list's names are not distinct and in order".into()
        })?;
        let keys: HashSet<_> = tickets.iter().flat_map(|it| [&it.key, &it.signer]).collect();
        SiteRule::DistinctKeys
            .enforce(keys.len() == 2 * tickets.len(), || "a key comes twice in the list".into())?;
        SiteRule::OwnTicket.enforce(tickets.contains(&self.ticket), || {
            "the list lacks this site's ticket".into()
        })?;
        if own.floor.all {
            SiteRule::AllPeers.enforce(
                list.names().eq(known.iter().map(|(name, _)| name)),
                || {
                    let listed: Vec<_> = list.names().collect();
                    let peers: Vec<_> = known.iter().map(|(name, _)| name).collect();
                    let (listed, peers) = (text::first_of(&listed, 10), text::first_of(&peers, 10));
                    format!("it demands all of its --peers ({peers}), and the list has {listed}")
                },
            )?;
        }
        // A wrong key in `--peers` also makes all other tickets differ, so keys are named first.
        tickets.iter().try_for_each(|ticket| self.check_signer(ticket, known))?;
        tickets.iter().try_for_each(|ticket| self.check_claims(ticket))
    }

    fn check_signer(&self, ticket: &Ticket, known: &Peers) -> Result<()> {
        let (own, other) = (&self.ticket.claims, &ticket.claims);
        let enforce = |rule, holds, why| enforce_on(ticket, rule, holds, why);
        let key = known.key_of(&other.name);
        if own.floor.peers == Digest::default() {
            let why = "has another key than before. If that site has a new key, take its line out of this worker's pinned-peers.txt";
            enforce(SiteRule::KnownPeers, key.is_none_or(|key| *key == ticket.signer), why)?;
        } else {
            enforce(SiteRule::KnownPeers, key.is_some(), "is of a site that is not in --peers")?;
            enforce(
                SiteRule::KnownPeers,
                key == Some(&ticket.signer),
                "has another key than --peers gives it",
            )?;
        }
        enforce(SiteRule::Signatures, ticket.is_signed(), "has a false signature")
    }

    fn check_claims(&self, ticket: &Ticket) -> Result<()> {
        let (own, other) = (&self.ticket.claims, &ticket.claims);
        let enforce = |rule, holds, why| enforce_on(ticket, rule, holds, why);
        enforce(SiteRule::SameCall, other.call == own.call, "is for another run, round or call")?;
        enforce(
            SiteRule::SameRequest,
            other.request == own.request,
            "is for another model, config or other terms",
        )?;
        enforce(
            SiteRule::SameLayout,
            other.layout == own.layout,
            "is for a reply of another layout",
        )?;
        if own.floor.all {
            enforce(
                SiteRule::SameFloor,
                other.floor.all,
                "does not demand min=all, as all sites must if one does",
            )?;
            enforce(
                SiteRule::SameFloor,
                other.floor == own.floor,
                "is of a site with other --peers",
            )?;
            // A coordinator that rolled back one site's state could compare two sums of all sites.
            let why = "comes from a ctx.state of other rounds. Under min=all, reset the state of all clients or of none, and give --abandon-round";
            enforce(SiteRule::SameHistory, other.history == own.history, why)?;
        }
        Ok(())
    }
}

fn enforce_on(ticket: &Ticket, rule: SiteRule, holds: bool, why: &str) -> Result<()> {
    rule.enforce(holds, || format!("the ticket of {} {why}", text::line(&ticket.claims.name)))
}
