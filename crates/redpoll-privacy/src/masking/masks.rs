//! A site's masks for a list: a private one, and one for each neighbour, which cancels that neighbour's.

use std::collections::BTreeSet;

use redpoll_aggregate::threads;
use redpoll_sys::text;
use x25519_dalek::StaticSecret;

use super::list::TicketList;
use super::peers::Peers;
use super::ticket::{HeldTicket, Ticket};
use crate::bytes::{ByteArray, Digest};
use crate::error::{Error, Result, invalid};
use crate::hashing::FieldHasher;
use crate::keystream::{Keystream, PIECE, StreamKey};
use crate::word::{Word, combine};

const LEAST_NEIGHBOURS: usize = 8;
/// Words that a thread masks at a time.
const BLOCK: usize = 64 << 10;

/// The words of a key's stream, to be added or subtracted modulo 2^64.
#[derive(Clone, Debug)]
pub struct Mask {
    pub(crate) key: StreamKey,
    pub(crate) adds: bool,
}

impl Mask {
    /// Applies `masks` to `words`, of which the first is number `start` of its vector.
    pub(crate) fn apply_all(masks: &[Self], start: usize, words: &mut [Word]) {
        let streams = masks.iter().map(|it| (Keystream::new(&it.key, 8 * start as u64), it.adds));
        let (mut streams, mut piece) = (Vec::from_iter(streams), [Word::default(); PIECE / 8]);
        for words in words.chunks_mut(piece.len()) {
            for (stream, adds) in &mut streams {
                stream.fill(piece[..words.len()].as_flattened_mut());
                match adds {
                    true => combine(words, &piece, u64::wrapping_add),
                    false => combine(words, &piece, u64::wrapping_sub),
                }
            }
        }
    }
}

/// Applies all of `masks` to the words of `vector`.
pub fn apply_masks(masks: &[Mask], vector: &mut [u8]) -> Result<()> {
    let threads = threads::count(None, vector.len());
    let blocks = (0..).step_by(BLOCK).zip(vector.as_chunks_mut().0.chunks_mut(BLOCK)).collect();
    threads::run(threads, blocks, |(), (start, words)| {
        Mask::apply_all(masks, start, words);
        Ok::<_, Error>(())
    })
}

/// The nearest indices to `own` on a ring of `len`. They are more than `colluders`, unless they are all,
/// so the honest sites stay connected in any order.
fn neighbours(own: usize, len: usize, colluders: usize) -> BTreeSet<usize> {
    let each_side = LEAST_NEIGHBOURS.max(colluders + 1).div_ceil(2).min(len - 1);
    (1..=each_side).flat_map(|step| [(own + step) % len, (own + len - step) % len]).collect()
}

/// X25519, unless the result is zero, which anyone could know.
fn shared_secret(own: &ByteArray<32>, other: &ByteArray<32>) -> Option<ByteArray<32>> {
    let shared = StaticSecret::from(own.0).diffie_hellman(&other.0.into());
    shared.was_contributory().then(|| ByteArray(shared.to_bytes()))
}

impl HeldTicket {
    /// The site's masks for `list`, the private one first. Fails unless the list keeps all rules, given
    /// the site's peers or the keys that it has pinned.
    pub fn masks(&self, list: &TicketList, known: &Peers) -> Result<Vec<Mask>> {
        self.check(list, known)?;
        let (digest, name) = (list.digest(), &self.ticket.claims.name);
        let own = list.names().position(|other| other == name).unwrap_or(0);
        let others = neighbours(own, list.0.len(), self.terms.colluders).into_iter();
        let private = Mask { key: self.private_key(&digest), adds: true };
        [Ok(private)]
            .into_iter()
            .chain(others.map(|index| self.mask_with(&list.0[index], &digest)))
            .collect()
    }

    pub(super) fn private_key(&self, list: &Digest) -> StreamKey {
        FieldHasher::new("private mask")
            .bytes(&self.secrets.mask)
            .bytes(list)
            .bytes(&self.ticket.claims.name)
            .key()
    }

    pub(super) fn mask_with(&self, neighbour: &Ticket, list: &Digest) -> Result<Mask> {
        let (own, other) = (&self.ticket.claims.name, &neighbour.claims.name);
        let Some(secret) = shared_secret(&self.secrets.exchange, &neighbour.key) else {
            return invalid(format!("the ticket of {} has a key of low order", text::line(other)));
        };
        let key = FieldHasher::new("pair mask")
            .bytes(secret)
            .bytes(list)
            .bytes(own.min(other))
            .bytes(own.max(other));
        // Signs by the ring's direction would cancel within each upload of a short list.
        Ok(Mask { key: key.key(), adds: own < other })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::masking::Openings;
    use crate::terms::SecureTerms;
    use crate::words::{ListSum, WordSum};

    #[test]
    fn shared_secrets_are_those_of_rfc_7748() {
        // Section 6.1.
        let bytes = |digits| ByteArray(hex::decode(digits).unwrap().try_into().unwrap());
        let alice = bytes("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a");
        let bob = bytes("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f");
        assert_eq!(
            shared_secret(&alice, &bob).unwrap().to_hex(),
            "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
        );
        assert!(shared_secret(&alice, &ByteArray::default()).is_none());
    }

    #[test]
    fn neighbours_are_mutual_and_more_than_the_colluders() {
        for (len, colluders) in (2..40).flat_map(|len| (0..len - 1).map(move |it| (len, it))) {
            for own in 0..len {
                let found = neighbours(own, len, colluders);
                assert!(!found.contains(&own) && found.len() > colluders);
                assert!(found.len() >= LEAST_NEIGHBOURS.min(len - 1));
                assert!(
                    found.iter().all(|other| neighbours(*other, len, colluders).contains(&own))
                );
            }
        }
    }

    #[test]
    fn an_upload_less_its_private_mask_is_still_masked_and_the_sum_is_right() {
        let terms = SecureTerms { min: 3, colluders: 1, group: 64, precision: 28 };
        for count in 3..=20 {
            let sites: Vec<_> =
                (0..count).map(|site| HeldTicket::of_test_site(site, terms)).collect();
            let list = TicketList(sites.iter().map(|held| held.ticket.clone()).collect());
            let mut sum = ListSum::default();
            for (site, held) in (1_u64..).zip(&sites) {
                let update = [site, 0, 0].map(u64::to_le_bytes).concat();
                let mut upload = update.clone();
                apply_masks(&held.masks(&list, &Peers::default()).unwrap(), &mut upload).unwrap();
                let key = Openings::default().open(held, &list.digest()).unwrap();
                assert!(site == 1 || !sum.is_intact(3).unwrap());
                sum.add(upload.clone().into(), Some(key.clone()));
                apply_masks(&[Mask { key, adds: false }], &mut upload).unwrap();
                assert!(
                    upload.chunks(8).zip(update.chunks(8)).all(|(masked, plain)| masked != plain)
                );
            }
            let expected = (1..=i128::from(count)).sum::<i128>();
            assert_eq!(WordSum(vec![sum]).read_all(0..3).unwrap(), [expected, 0, 0]);
        }
    }
}
