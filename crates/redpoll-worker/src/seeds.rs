//! Every random choice of a run, made from its seed by a hash, so that it is the same on every machine
//! and in every release.

/// The purpose of the seed of a client's hook.
const CLIENT: &str = "client";
/// The name of a hook, and the purpose of its seed.
pub const SETUP: &str = "setup";
/// The name of a hook, and the purpose of its seed.
pub const INIT: &str = "init";
/// The name of a hook, and the purpose of its seed.
pub const TEST: &str = "test";
/// The name of a hook, and the purpose of its seed.
pub const EXPORT: &str = "export";
/// The name of a hook, and the purpose of its seed.
pub const ROUND: &str = "round";
/// The name of a hook, and the start of its seed's purpose.
pub const DURATION: &str = "duration";

/// An endless stream of bytes for one `purpose`.
pub fn stream(seed: u64, round: u64, purpose: &str, name: &str) -> blake3::OutputReader {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes()).update(&round.to_le_bytes());
    hasher.update(purpose.as_bytes()).update(&[0]).update(name.as_bytes());
    hasher.finalize_xof()
}

/// The next 8 bytes of `stream`.
pub fn next_word(stream: &mut blake3::OutputReader) -> u64 {
    let mut bytes = [0; 8];
    stream.fill(&mut bytes);
    u64::from_le_bytes(bytes)
}

/// The seed that a hook gets.
pub fn for_call(seed: u64, round: u64, purpose: &str, name: &str) -> u32 {
    next_word(&mut stream(seed, round, purpose, name)) as u32
}

/// The seed that `client` gets in the call with this number.
pub(crate) fn for_client(seed: u64, round: u64, call: u64, client: &str) -> u32 {
    match call {
        0 => for_call(seed, round, CLIENT, client),
        _ => for_call(seed, round, &format!("{CLIENT} {call}"), client),
    }
}

/// The seed that `init` gets in a run with `seed`.
pub fn init_seed(seed: u64) -> u32 {
    for_call(seed, 0, INIT, "")
}
