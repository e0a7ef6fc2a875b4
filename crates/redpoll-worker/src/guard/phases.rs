//! The requests that follow a ticket: `mask` uploads for a list, and `open` gives the private mask's key.

use std::io::Write;

use redpoll_privacy::Digest;
use redpoll_privacy::masking::{CallId, HeldTicket, Peers, TicketList, apply_masks};
use redpoll_sys::atomic;
use redpoll_tensor::{Data, Value, record};

use super::keys::{PINNED_PEERS, pinned_peers};
use super::site::{Guard, GuardError, refuse};
use crate::client::protected::{MaskRequest, OpenRequest};

impl Guard {
    fn journalled(&self, id: &CallId) -> Result<(HeldTicket, Data), GuardError> {
        self.journal.settle(self.file.ledger.spent.releases)?;
        let entry = self.journal.find(id, &Digest::default())?;
        match entry.and_then(|entry| entry.ticket.zip(entry.words)) {
            Some(found) => Ok(found),
            None => refuse(
                "its journal has no ticket for this call: the worker's --dir was lost or replaced",
            ),
        }
    }

    /// The ticket for a call, and its words if they are at hand.
    fn ticket_for(&mut self, id: &CallId) -> Result<(HeldTicket, Option<Data>), GuardError> {
        let (held, words) = match &mut self.newest {
            Some((held, words)) if held.ticket.claims.call == *id => (held.clone(), words.take()),
            _ => self.journalled(id).map(|(held, words)| (held, Some(words)))?,
        };
        // Other sites rely on the floor that the ticket states, and this site's owner on the current one, so
        // the two must be the same.
        if held.ticket.claims.floor != self.policy.floor()
            || self.policy.least_terms().is_some_and(|it| !held.terms().meets(&it))
        {
            return refuse(
                "its --peers or --require-secure have changed since its ticket for this call, so the run needs --abandon-round",
            );
        }
        Ok((held, words))
    }

    /// The site's upload for the list in `shared`.
    pub(crate) fn mask(&mut self, shared: &Value) -> Result<Value, GuardError> {
        let MaskRequest { id, list, .. } = record::from_value(shared.clone())?;
        let (held, words) = self.ticket_for(&id)?;
        self.journal.openings(&id)?.check_list(&id, &list.digest())?;
        let masks = match &self.policy.peers {
            Some(peers) => held.masks(&list, peers)?,
            None => {
                let pinned = pinned_peers(&self.dir)?;
                let masks = held.masks(&list, &pinned)?;
                self.pin(&list, pinned).map(|()| masks)?
            }
        };
        let words = words.map_or_else(|| self.journalled(&id).map(|it| it.1), Ok)?;
        let mut upload = words.into_vec()?;
        apply_masks(&masks, &mut upload)?;
        Ok(Value::Bytes(upload.into()))
    }

    /// Adds the keys in a checked `list` to those that are `pinned`.
    fn pin(&self, list: &TicketList, mut pinned: Peers) -> Result<(), GuardError> {
        let before = pinned.count();
        list.0
            .iter()
            .try_for_each(|ticket| pinned.add(&ticket.claims.name, ticket.signer.clone()))?;
        if pinned.count() > before {
            atomic::write(&self.dir.join(PINNED_PEERS), |writer| {
                writer.write_all(pinned.to_text().as_bytes())
            })?;
        }
        Ok(())
    }

    /// The key of the site's private mask for the list in `shared`.
    pub(crate) fn open(&mut self, shared: &Value) -> Result<Value, GuardError> {
        let OpenRequest { id, list, .. } = record::from_value(shared.clone())?;
        let ((held, _), mut openings) = (self.ticket_for(&id)?, self.journal.openings(&id)?);
        let key = openings.open(&held, &list)?;
        // Also for a repeat, since the last write may have failed before it was synced.
        self.journal.save_openings(&id, &openings)?;
        Ok(record::to_value(&key))
    }
}
