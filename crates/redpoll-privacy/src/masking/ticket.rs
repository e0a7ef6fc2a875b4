//! The first phase: a site that has its reply ready signs a ticket, which says for what.

use serde::{Deserialize, Serialize};
use x25519_dalek::StaticSecret;

use super::identity::{PublicKey, SigningKey, is_signed};
use crate::bytes::{ByteArray, Digest};
use crate::hashing::FieldHasher;
use crate::terms::SecureTerms;

/// Tells a call from all others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallId {
    /// The run's id.
    pub run: String,
    /// Which copy of the run's folder makes the call. The original has none.
    pub branch: String,
    #[allow(missing_docs)]
    pub round: u64,
    /// It rises from call to call, all through the run.
    pub number: u64,
}

/// What a site's worker enforces, whatever the run says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Floor {
    /// The fewest sites in a sum; 0 if it leaves that to the run.
    pub min: usize,
    /// Whether each sum must have all of its peers.
    pub all: bool,
    /// The hash of its peers; zeros if it pins keys as it meets them.
    pub peers: Digest,
}

/// What a site says of its reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TicketClaims {
    #[allow(missing_docs)]
    pub call: CallId,
    /// The site's name.
    pub name: String,
    /// The hash of all that it was sent, with the terms.
    pub request: Digest,
    /// The hash of its reply's layout.
    pub layout: Digest,
    /// Under `min=all`, the hash of the requests that have made its `ctx.state`; otherwise zeros.
    pub history: Digest,
    #[allow(missing_docs)]
    pub floor: Floor,
}

/// A site's claims and its key for this call, signed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    #[allow(missing_docs)]
    pub claims: TicketClaims,
    /// Its fresh X25519 key.
    pub(super) key: ByteArray<32>,
    /// The key that has signed.
    pub signer: PublicKey,
    pub(crate) signature: ByteArray<64>,
}

impl Ticket {
    /// What is signed.
    pub(super) fn digest(&self) -> Digest {
        let TicketClaims { call, name, request, layout, history, floor } = &self.claims;
        let hasher = FieldHasher::new("ticket").bytes(&call.run).bytes(&call.branch);
        let hasher = hasher.number(call.round).number(call.number).bytes(name);
        let hasher = hasher.bytes(request).bytes(layout).bytes(history);
        let hasher = hasher.number(floor.min as u64).number(floor.all.into()).bytes(&floor.peers);
        hasher.bytes(&self.key).bytes(&self.signer).digest()
    }

    /// Whether its signer has signed it.
    pub fn is_signed(&self) -> bool {
        is_signed(&self.signer, &self.digest().0, &self.signature)
    }
}

/// The secrets that a site draws for one call.
#[derive(Clone, Serialize, Deserialize)]
pub struct TicketSecrets {
    /// Its X25519 secret, from which the masks with its neighbours come.
    pub exchange: ByteArray<32>,
    /// What its private mask comes from.
    pub mask: ByteArray<32>,
}

/// A ticket, as the site that has issued it keeps it.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeldTicket {
    #[allow(missing_docs)]
    pub ticket: Ticket,
    pub(super) secrets: TicketSecrets,
    pub(super) terms: SecureTerms,
}

impl HeldTicket {
    /// Signs `claims`. [`Openings::check_new`](super::Openings::check_new) must have allowed their call.
    pub fn issue(
        claims: TicketClaims,
        terms: SecureTerms,
        secrets: TicketSecrets,
        signer: &SigningKey,
    ) -> Self {
        let key = x25519_dalek::PublicKey::from(&StaticSecret::from(secrets.exchange.0));
        let (key, signature) = (ByteArray(key.to_bytes()), ByteArray::default());
        let mut ticket = Ticket { claims, key, signer: signer.public(), signature };
        ticket.signature = signer.sign(&ticket.digest().0);
        Self { ticket, secrets, terms }
    }

    /// The terms under which it was issued.
    pub fn terms(&self) -> SecureTerms {
        self.terms
    }
}

#[cfg(test)]
impl HeldTicket {
    /// The ticket of a site whose name and keys follow from its `number`.
    pub(super) fn of_test_site(number: u8, terms: SecureTerms) -> Self {
        let secret = |purpose| FieldHasher::new(purpose).number(number.into()).digest();
        let claims = TicketClaims { name: format!("{number:03}"), ..TicketClaims::default() };
        let secrets = TicketSecrets { exchange: secret("exchange"), mask: secret("mask") };
        Self::issue(claims, terms, secrets, &SigningKey::new(&secret("signer")))
    }
}
