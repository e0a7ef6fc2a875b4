//! What a client keeps between rounds.
//!
//! A client has two files and writes them in turn. The run says how many saves it has accepted, so
//! one file holds the accepted state, and a round that is done again overwrites only the other.

use std::path::Path;

use redpoll_runner::Files;

use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Error, IoContext, Result, Value};

use crate::config::same_dict;

const FORMAT: Format = Format { name: "client state", version: 1 };

/// A hash stands for the name, which may be any text.
fn name(client: &str, saves: u64) -> String {
    format!("{}.{}", &blake3::hash(client.as_bytes()).to_hex()[..32], saves % 2)
}

/// The files of a call that comes after `saves`.
pub(super) fn files(client: &str, saves: u64) -> Files {
    Files { reads: (saves > 0).then(|| name(client, saves)), writes: name(client, saves + 1) }
}

/// The state of the client's save number `saves`.
pub(super) fn load(dir: &Path, client: &str, saves: u64) -> Result<Dict> {
    if saves == 0 {
        return Ok(Dict::new());
    }
    let path = dir.join(name(client, saves));
    let mut saved = FORMAT.open(&path)?.copied()?;
    if saved.take::<u64>("saves")? != saves || saved.take::<String>("client")? != client {
        return Err(Error::Invalid("not the state of the client's last accepted round".into())
            .in_file(&path));
    }
    saved.take("state")
}

/// Any of the states in `dir`, accepted or not.
pub(crate) fn any(dir: &Path) -> Option<Value> {
    let mut entries = std::fs::read_dir(dir).ok()?.flatten();
    entries.find_map(|entry| {
        FORMAT.open(&entry.path()).ok()?.take::<Dict>("state").ok().map(Value::Dict)
    })
}

/// Saves `state` as the one after `saves`, unless it is as `before`. Says whether it did.
pub(super) fn save(
    dir: &Path,
    client: &str,
    saves: u64,
    before: Dict,
    state: Dict,
) -> Result<bool> {
    if same_dict(&before, &state) {
        return Ok(false);
    }
    std::fs::create_dir_all(dir).cannot("make", dir)?;
    let content = [
        ("client", client.into()),
        ("saves", Value::Int(saves as i64 + 1)),
        ("state", state.into()),
    ];
    FORMAT.save(Value::dict(content), &dir.join(name(client, saves + 1)))?;
    Ok(true)
}
