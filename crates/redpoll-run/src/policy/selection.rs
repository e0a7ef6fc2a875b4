//! Picks clients at random, in the same way on every machine and in every release.

use redpoll_worker::seeds::{next_word, stream};

/// Up to `count` of the indices `among` in `names`, in order. Each name draws its own lot, so whether
/// one is picked before another does not depend on the rest.
pub(crate) fn pick(
    (seed, round, purpose): (u64, u64, &str),
    names: &[String],
    mut among: Vec<usize>,
    count: usize,
) -> Vec<usize> {
    if count < among.len() {
        let lot = |index: usize| next_word(&mut stream(seed, round, purpose, &names[index]));
        let mut lots: Vec<_> = among.into_iter().map(|index| (lot(index), index)).collect();
        lots.select_nth_unstable(count);
        among = lots[..count].iter().map(|(_, index)| *index).collect();
    }
    among.sort_unstable();
    among
}
