//! The third phase: a site gives the key of its private mask for one list of a call, and never for another.

use serde::{Deserialize, Serialize};

use super::rules::SiteRule;
use super::ticket::{CallId, HeldTicket};
use crate::bytes::Digest;
use crate::error::Result;
use crate::keystream::StreamKey;

/// What a site has opened in one run. It is kept for good.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Openings {
    /// The last round in which a call was opened.
    round: u64,
    /// The number of each call that was opened in it, and the hash of its list.
    calls: Vec<(u64, Digest)>,
}

impl Openings {
    /// Fails unless `call` comes after all that have been opened, so that it may get a new ticket.
    pub fn check_new(&self, call: &CallId) -> Result<()> {
        let last = self.calls.iter().map(|(number, _)| (self.round, *number)).max();
        SiteRule::NoOldCalls.enforce(last < Some((call.round, call.number)), || {
            let (round, number) = last.unwrap_or_default();
            format!(
                "it has opened call {number} in round {round}, and is asked for call {} in round {}: the run's folder is an older copy, or has lost its ledger",
                call.number, call.round
            )
        })
    }

    /// Fails if another list than this has been opened for `call`, or may have been.
    pub fn check_list(&self, call: &CallId, list: &Digest) -> Result<()> {
        let is_other = |(number, opened): &(u64, Digest)| *number == call.number && opened != list;
        let is_free =
            call.round > self.round || call.round == self.round && !self.calls.iter().any(is_other);
        SiteRule::OneOpening
            .enforce(is_free, || "it has opened another list of this call, or a later round".into())
    }

    /// The key of the private mask for `list`. It must not be sent before these openings are stored.
    pub fn open(&mut self, held: &HeldTicket, list: &Digest) -> Result<StreamKey> {
        let call = &held.ticket.claims.call;
        self.check_list(call, list)?;
        if call.round > self.round {
            (self.round, self.calls) = (call.round, Vec::new());
        }
        if self.calls.iter().all(|(number, _)| *number != call.number) {
            self.calls.push((call.number, list.clone()));
        }
        Ok(held.private_key(list))
    }
}
