//! All of a run's chance, made from its seed by a hash, so that it is the same on every machine and
//! in every release.

pub(crate) const CLIENT: &str = "client";
pub(crate) const SETUP: &str = "setup";
pub(crate) const INIT: &str = "init";
pub(crate) const TEST: &str = "test";

/// An endless stream of bytes for one `purpose`.
pub(crate) fn stream(seed: u64, round: u64, purpose: &str, name: &str) -> blake3::OutputReader {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes()).update(&round.to_le_bytes());
    hasher.update(purpose.as_bytes()).update(&[0]).update(name.as_bytes());
    hasher.finalize_xof()
}

pub(crate) fn next_word(stream: &mut blake3::OutputReader) -> u64 {
    let mut bytes = [0; 8];
    stream.fill(&mut bytes);
    u64::from_le_bytes(bytes)
}

/// The seed that a hook gets.
pub(crate) fn for_call(seed: u64, round: u64, purpose: &str, name: &str) -> u32 {
    next_word(&mut stream(seed, round, purpose, name)) as u32
}

/// The seed that `init` gets in a run with `seed`.
pub fn init_seed(seed: u64) -> u32 {
    for_call(seed, 0, INIT, "")
}

/// Up to `count` of the places `among` in `names`, in order. Each name draws its own lot, so whether
/// one is picked before another does not depend on the rest.
pub(crate) fn pick(
    seed: u64,
    round: u64,
    purpose: &str,
    names: &[String],
    mut among: Vec<usize>,
    count: usize,
) -> Vec<usize> {
    if count < among.len() {
        let lot = |place: usize| next_word(&mut stream(seed, round, purpose, &names[place]));
        let mut lots: Vec<_> = among.into_iter().map(|place| (lot(place), place)).collect();
        lots.select_nth_unstable(count);
        among = lots[..count].iter().map(|(_, place)| *place).collect();
    }
    among.sort_unstable();
    among
}
