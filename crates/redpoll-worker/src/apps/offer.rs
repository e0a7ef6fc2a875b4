//! An app's files as a run offers them, within limits that both sides check.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use redpoll_privacy::masking::{PublicKey, SigningKey, is_signed};
use redpoll_privacy::{ByteArray, Digest, FieldHasher};
use redpoll_sys::{Error, IoContext, Result, atomic, sha256, text};
use redpoll_tensor::{Data, Dict, Value, record};
use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use super::names;

const MAX_FILES: usize = 1000;
const MAX_BYTES: usize = 32 << 20;

/// A signature of an app's digest.
#[derive(Clone, Serialize, Deserialize)]
pub struct AppSignature {
    /// The key of the signer's `redpoll identity`.
    pub signer: PublicKey,
    signature: ByteArray<64>,
}

impl AppSignature {
    fn message(digest: &str) -> Digest {
        FieldHasher::new("shipped app").bytes(digest).digest()
    }

    /// Whether one of `keys` has made it, for the app with `digest`.
    pub(super) fn is_by(&self, keys: &[PublicKey], digest: &str) -> bool {
        keys.contains(&self.signer)
            && is_signed(&self.signer, &Self::message(digest).0, &self.signature)
    }
}

/// An app's files in memory. Their names are safe, and their hashes are those of the manifest.
#[derive(Clone)]
pub struct Offer {
    manifest: Manifest,
    files: BTreeMap<String, Vec<u8>>,
    /// Any signature that came with it. It is not verified yet.
    pub signature: Option<AppSignature>,
}

/// The form in which it travels.
#[derive(Serialize, Deserialize)]
struct OfferRecord {
    entry: String,
    #[serde(with = "record::raw")]
    files: Dict,
    signature: Option<AppSignature>,
}

fn check_size(files: usize, bytes: usize) -> Result<()> {
    let excess = match (files > MAX_FILES, bytes > MAX_BYTES) {
        (true, _) => format!("it has {files} files, and the limit is {MAX_FILES}"),
        (_, true) => format!("its files are past the limit of {} MiB", MAX_BYTES >> 20),
        _ => return Ok(()),
    };
    Err(Error::Invalid(excess))
}

impl Offer {
    /// Takes `files`, whose sizes are checked before any is read.
    fn new(entry: String, files: Vec<(String, Data)>) -> Result<Self> {
        check_size(files.len(), files.iter().map(|(_, data)| data.len()).sum())?;
        let files = files.into_iter().map(|(name, data)| Ok((name, data.to_vec()?)));
        let files = files.collect::<Result<BTreeMap<_, _>>>()?;
        let hashes = files.iter().map(|(name, bytes)| (name.clone(), sha256::of(bytes)));
        let manifest = Manifest { entry, files: hashes.collect() };
        names::check(&manifest).map_err(Error::Invalid)?;
        Ok(Self { manifest, files, signature: None })
    }

    /// Reads the files of `manifest` in `root`. Fails if one is a link, or has other bytes by now.
    pub fn read(root: &Path, manifest: &Manifest) -> Result<Self> {
        names::check(manifest).map_err(Error::Invalid)?;
        let (mut files, mut bytes) = (Vec::new(), 0);
        for name in manifest.files.keys() {
            let mut ways = Path::new(name).ancestors().filter(|way| !way.as_os_str().is_empty());
            if let Some(link) = ways.find(|way| root.join(way).is_symlink()) {
                let link = text::path(link);
                return Err(Error::invalid(format!("{link} is a link: put a copy in its place")));
            }
            let data = Data::open(&root.join(name))?;
            bytes += data.len();
            check_size(manifest.files.len(), bytes)?;
            files.push((name.clone(), data.to_vec()?.into()));
        }
        let offer = Self::new(manifest.entry.clone(), files)?;
        match manifest.files.iter().find(|(name, hash)| offer.manifest.files[*name] != **hash) {
            Some((name, _)) => {
                Err(Error::invalid(format!("{} has been changed", text::line(name))))
            }
            None => Ok(offer),
        }
    }

    /// Fails if it has a file that a run must not send.
    pub fn check_no_secrets(&self) -> Result<()> {
        match self.files.keys().find(|name| names::looks_secret(name)) {
            Some(name) => Err(Error::invalid(format!(
                "{} looks like a key or a token: leave it out of include",
                text::line(name)
            ))),
            None => Ok(()),
        }
    }

    /// Adds the signature of `key`.
    pub fn sign(&mut self, key: &SigningKey) {
        let signature = key.sign(&AppSignature::message(&self.manifest.digest()).0);
        self.signature = Some(AppSignature { signer: key.public(), signature });
    }

    #[allow(missing_docs)]
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Each file's bytes, by its name.
    pub fn files(&self) -> &BTreeMap<String, Vec<u8>> {
        &self.files
    }

    /// The form in which it travels.
    pub fn to_value(&self) -> Value {
        let file = |(name, bytes): (&String, &Vec<u8>)| {
            (name.as_str().into(), Value::Bytes(bytes.clone().into()))
        };
        record::to_value(&OfferRecord {
            entry: self.manifest.entry.clone(),
            files: self.files.iter().map(file).collect(),
            signature: self.signature.clone(),
        })
    }

    /// Reads what [`Offer::to_value`] gave, from a run that is not trusted.
    pub fn from_value(value: Value) -> Result<Self> {
        let OfferRecord { entry, files, signature } = record::from_value(value)?;
        let files = files.into_iter().map(|(name, content)| match content {
            Value::Bytes(data) => Ok((name.to_string(), data)),
            other => Err(Error::invalid(format!("a file is {}, not bytes", other.kind()))),
        });
        Ok(Self { signature, ..Self::new(entry, files.collect::<Result<_>>()?)? })
    }

    /// Writes the files into the new `folder`. If the copy `is_durable`, it outlasts a power cut.
    pub fn write(&self, folder: &Path, is_durable: bool) -> Result<()> {
        for (name, bytes) in &self.files {
            let path = folder.join(name);
            let write = || {
                fs::create_dir_all(atomic::folder_of(&path))?;
                // It fails where a file system takes two of the names for one.
                let mut file = fs::File::create_new(&path)?;
                file.write_all(bytes)?;
                if is_durable { atomic::sync(&file) } else { Ok(()) }
            };
            write().cannot("write", &path)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(entry: &str, names: &[&str], size: usize) -> Result<Offer> {
        let files = names.iter().map(|name| ((*name).into(), Value::Bytes(vec![0; size].into())));
        let files = files.collect();
        Offer::from_value(record::to_value(&OfferRecord {
            entry: entry.into(),
            files,
            signature: None,
        }))
    }

    fn refusal(entry: &str, names: &[&str], size: usize) -> String {
        offered(entry, names, size).err().expect("a refusal").to_string()
    }

    #[test]
    fn names_stay_within_the_folder_and_apart() {
        assert!(offered("a.py:app", &["a.py", "lib/é.py", "lib/.hidden", "a b/c"], 1).is_ok());
        for (name, why) in [
            ("../x.py", "not within"),
            ("lib/../../x.py", "not within"),
            ("/etc/x", "not within"),
            ("lib//x", "not within"),
            ("./a.py", "not within"),
            ("", "not within"),
            ("lib\\..\\x", "backslash"),
            ("a.py:app", "colon"),
            ("x\0", "can't be seen"),
            ("x\n0000  y", "can't be seen"),
            ("x\u{202e}yp.txt", "can't be seen"),
            ("e\u{301}.py", "can't be seen"),
            ("A.PY", "one name"),
            ("a.py/x", "one name"),
            ("LIB/y", "one name"),
            ("__pycache__/a.cpython-312.pyc", "compiled"),
            ("helper.PYC", "compiled"),
            ("a/b/c/d/e/f/g/h/i", "more than"),
            (&"x".repeat(256), "more than"),
        ] {
            let said = refusal("a.py:app", &["a.py", "lib/x", name], 1);
            assert!(said.contains(why), "{name:?}: {said}");
        }
    }

    #[test]
    fn the_entry_is_one_of_the_files() {
        for entry in ["b.py:app", "/etc/a.py:app", "a.py:../x", "a.py:", "a.py", "..", ""] {
            assert!(refusal(entry, &["a.py"], 1).contains("its entry"), "{entry}");
        }
    }

    #[test]
    fn size_and_count_are_limited() {
        assert!(offered(".", &["a", "b"], MAX_BYTES / 2).is_ok());
        assert!(refusal(".", &["a", "b"], MAX_BYTES / 2 + 1).contains("the limit"));
        let names: Vec<_> = (0..=MAX_FILES).map(|n| n.to_string()).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        assert!(offered(".", &names[1..], 0).is_ok());
        assert!(refusal(".", &names, 0).contains("the limit"));
    }

    #[test]
    fn a_signature_holds_for_one_app_and_one_key() {
        let [lead, other] = [1, 2].map(|byte| SigningKey::new(&ByteArray([byte; 32])));
        let [mut offer, changed] = [1, 2].map(|size| offered(".", &["a"], size).unwrap());
        offer.sign(&lead);
        let mut signature = Offer::from_value(offer.to_value()).unwrap().signature.unwrap();
        let digest = offer.manifest.digest();
        assert!(signature.is_by(&[other.public(), lead.public()], &digest));
        assert!(!signature.is_by(&[other.public()], &digest));
        assert!(!signature.is_by(&[lead.public()], &changed.manifest.digest()));
        signature.signer = other.public();
        assert!(!signature.is_by(&[other.public()], &digest));
    }
}
