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
                    let names: Vec<_> = list.names().collect();
                    format!(
                        "it demands all of its {} peers in each sum, and the list has {}",
                        known.count(),
                        text::first_of(&names, 10)
                    )
                },
            )?;
        }
        tickets.iter().try_for_each(|ticket| self.check_other(ticket, known))
    }

    fn check_other(&self, ticket: &Ticket, known: &Peers) -> Result<()> {
        let (own, other) = (&self.ticket.claims, &ticket.claims);
        let enforce = |rule: SiteRule, holds: bool, why: &str| {
            rule.enforce(holds, || format!("the ticket of {} {why}", text::line(&other.name)))
        };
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
        enforce(SiteRule::Signatures, ticket.is_signed(), "has a false signature")?;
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
                other.floor == own.floor,
                "does not demand min=all with the same peers",
            )?;
            // A coordinator that rolled back one site's state could compare two sums of all sites.
            let why = "comes from a ctx.state of other rounds. Under min=all, reset the state of all clients or of none";
            enforce(SiteRule::SameHistory, other.history == own.history, why)?;
        }
        Ok(())
    }
}
