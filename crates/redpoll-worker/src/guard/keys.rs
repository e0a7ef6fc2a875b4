//! The files with a party's keys: `privacy.key`, a site's `signing.key`, and lists of peers.

use std::io::Write;
use std::path::Path;

use redpoll_privacy::ByteArray;
use redpoll_privacy::masking::{Peers, SigningKey};
use redpoll_privacy::noise::PrivacyKey;
use redpoll_sys::{Error, IoContext, Result, atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, record};

/// The name of the file with a party's [`PrivacyKey`].
pub const PRIVACY_KEY: &str = "privacy.key";
/// The name of the file with a site's [`SigningKey`].
pub const SIGNING_KEY: &str = "signing.key";
/// The name of the file with the keys that a site without `--peers` has met.
pub(super) const PINNED_PEERS: &str = "pinned-peers.txt";

const SIGNING_FORMAT: Format = Format { name: "signing key", version: 1 };
/// Room for 100,000 sites.
const MAX_PEERS_BYTES: usize = 16 << 20;

/// Reads a file that holds a key's 32 bytes, and nothing else.
pub fn read_privacy_key(path: &Path) -> Result<PrivacyKey> {
    let (data, mut key) = (Data::open(path)?, ByteArray::default());
    if data.len() != key.0.len() {
        let why = format!("a privacy key is 32 random bytes, and this file has {}", data.len());
        return Err(Error::invalid(why).in_file(path));
    }
    data.read_at(0, &mut key.0).map(|()| PrivacyKey(key))
}

/// Writes what [`read_privacy_key`] reads, for its owner alone.
pub fn write_privacy_key(key: &PrivacyKey, path: &Path) -> Result<()> {
    atomic::write_private(path, |writer| writer.write_all(key.0.as_ref()))
}

/// The key that goes with the `ledger`, which has its `fingerprint`.
pub fn ledgers_key(ledger: &Path, fingerprint: &ByteArray<32>) -> Result<PrivacyKey> {
    let path = ledger.with_file_name(PRIVACY_KEY);
    let why = match path.exists().then(|| read_privacy_key(&path)).transpose()? {
        Some(key) if key.fingerprint() == *fingerprint => return Ok(key),
        Some(_) => "it is damaged, or not the key",
        None => "it is missing, and is the key",
    };
    let why = format!("{why} that {} was made with: restore it from a backup", text::path(ledger));
    Err(Error::invalid(why).in_file(&path))
}

/// The signing key in a worker's folder `dir`. If there is none, it is made.
pub fn signing_key(dir: &Path) -> Result<SigningKey> {
    let path = dir.join(SIGNING_KEY);
    if !path.try_exists().cannot("open", &path)? {
        std::fs::create_dir_all(dir).cannot("make the folder", dir)?;
        SIGNING_FORMAT.save_private(record::to_value(&ByteArray::<32>::random()?), &path)?;
    }
    let secret = record::from_value(SIGNING_FORMAT.open(&path)?);
    Ok(SigningKey::new(&secret.map_err(|error| error.in_file(&path))?))
}

/// Reads a file of the lines that `redpoll identity` prints.
pub fn read_peers(path: &Path) -> Result<Peers> {
    let data = Data::open(path)?;
    if data.len() > MAX_PEERS_BYTES {
        return Err(Error::invalid("a list of peers takes at most 16 MiB").in_file(path));
    }
    Peers::parse(&text::decode(&data.to_vec()?).0)
        .map_err(|why| Error::invalid(why.to_string()).in_file(path))
}

/// The keys that the worker in `dir` has pinned.
pub fn pinned_peers(dir: &Path) -> Result<Peers> {
    let path = dir.join(PINNED_PEERS);
    if path.try_exists().cannot("open", &path)? { read_peers(&path) } else { Ok(Peers::default()) }
}
