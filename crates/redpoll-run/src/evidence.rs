//! What a round records of real workers: the code that each has run, and the hashes of its updates.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use redpoll_sys::sha256;
use redpoll_tensor::codec::Encoded;
use redpoll_worker::apps::short_digest;
use redpoll_worker::{Fault, Origin, Outcome};

use crate::error::clients_named;
use crate::{Phase, Result};

/// The digest that the history has last recorded for each client.
pub(crate) type KnownCode = HashMap<String, String>;

#[derive(Clone, Debug, Default)]
pub(crate) struct RoundEvidence {
    /// The digest of each client's app: of the one that has trained, if it has had two.
    pub(crate) code: BTreeMap<String, String>,
    /// For each client that audits, the SHA-256 of each reply that has come of a `train`.
    pub(crate) updates: BTreeMap<String, Vec<String>>,
    /// The causes of failures that hold nothing private, so that a site can pass them up.
    pub(crate) public_causes: BTreeSet<String>,
}

impl RoundEvidence {
    /// Notes the `outcome` of a call of `phase`. The hash is of what has arrived, not the worker's word.
    pub(crate) fn add(
        &mut self,
        client: &str,
        phase: Phase,
        outcome: &Outcome,
        origin: Origin,
    ) -> Result<()> {
        if let Some(code) = origin.code.filter(|code| sha256::is_a_hash(code))
            && (phase == Phase::Train || !self.code.contains_key(client))
        {
            self.code.insert(client.into(), code);
        }
        match outcome {
            Outcome::Returned(reply) if origin.is_audited && phase == Phase::Train => {
                // A reply that is past the codec's limits is refused next.
                if let Ok(encoded) = Encoded::new(reply) {
                    self.updates.entry(client.into()).or_default().push(encoded.sha256()?);
                }
            }
            Outcome::Raised(fault) => self.public_causes.extend(public_cause(fault)),
            _ => {}
        }
        Ok(())
    }

    /// A warning for each digest that `is_new`, and differs from the run's `own`, or from the others
    /// if that is unknown.
    pub(crate) fn differences(
        &self,
        own: Option<&str>,
        is_new: impl Fn(&str) -> bool,
    ) -> Vec<String> {
        let mut clients = BTreeMap::<&str, Vec<&str>>::new();
        self.code.iter().for_each(|(client, code)| clients.entry(code).or_default().push(client));
        let usual = clients.iter().max_by_key(|(_, all)| all.len()).map(|(code, _)| *code);
        let Some(expected) = own.or(usual) else { return Vec::new() };
        let whose = if own.is_some() { "the run's" } else { "the others'" };
        let warning = |(code, clients): (&&str, &Vec<&str>)| {
            format!(
                "the code of {} differs: its digest is {}, and {whose} is {}. --same-code (same_code=True) turns such workers away",
                clients_named(clients),
                short_digest(code),
                short_digest(expected)
            )
        };
        clients.iter().filter(|(code, _)| **code != expected && is_new(code)).map(warning).collect()
    }
}

/// The part of `fault` that holds nothing private. A real worker has already cut a safe error or a
/// refusal down to that part.
fn public_cause(fault: &Fault) -> Option<String> {
    let is_cut = [Fault::SAFE, Fault::REFUSED].contains(&&*fault.kind);
    fault.public.as_deref().or(is_cut.then_some(&*fault.detail)).map(Into::into)
}
