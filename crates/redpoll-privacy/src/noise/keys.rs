//! The secret from which a party's noise and lots come. They never come from the run's seed, which
//! the coordinator and all sites know.

use super::sampler::add_noise;
use crate::bytes::{ByteArray, Digest};
use crate::error::Result;
use crate::hashing::FieldHasher;
use crate::words::CHECK_WORDS;

/// The 256 random bits in a `privacy.key`.
#[derive(Clone, Debug, PartialEq)]
pub struct PrivacyKey(pub ByteArray<32>);

/// Whether a uniform `word` wins a lot with the chance `rate`. The chance errs downwards.
pub(super) fn wins(word: u64, rate: f64) -> bool {
    u128::from(word) < (rate * 2_f64.powi(64)) as u128
}

impl PrivacyKey {
    /// What a ledger keeps, to tell that the key is still its own.
    pub fn fingerprint(&self) -> Digest {
        FieldHasher::new("key fingerprint").bytes(&self.0).digest()
    }

    /// The key for the copy of a run that has this `branch`. The original has none, and keeps this key.
    pub fn of_branch(&self, branch: &str) -> Self {
        match branch {
            "" => self.clone(),
            _ => Self(FieldHasher::new("branch key").bytes(&self.0).bytes(branch).digest()),
        }
    }

    /// Adds noise to the clipped `vector` that `party` releases at this `place` in its ledger. The hash
    /// of the `request` covers the terms. No two vectors get the same noise, and check words get none.
    pub fn add_noise(
        &self,
        party: &str,
        place: u64,
        request: &Digest,
        vector: &mut [u8],
    ) -> Result<()> {
        let hasher = FieldHasher::new("release").bytes(&self.0).bytes(party).number(place);
        let (key, words) =
            (hasher.bytes(request).bytes(&*vector).digest(), vector.as_chunks_mut().0);
        let noised = words.len() - CHECK_WORDS;
        add_noise(&mut words[..noised], &key)
    }

    /// The key of the batches and the noise of one call's private steps.
    pub fn for_steps(&self, party: &str, place: u64, (round, call): (u64, u64)) -> Digest {
        let hasher = FieldHasher::new("steps").bytes(&self.0).bytes(party).number(place);
        hasher.number(round).number(call).digest()
    }

    /// Whether `client` takes part in the release at `place`.
    pub fn draws(&self, client: &str, place: u64, rate: f64) -> bool {
        let lot = FieldHasher::new("lot").bytes(&self.0).number(place).bytes(client).key();
        wins(u64::from_le_bytes(lot.0), rate)
    }
}
