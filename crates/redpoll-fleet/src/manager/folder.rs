//! A manager's folder, as `docs/formats.md` describes it. Only its owner can read the files.

use std::io::Write;
use std::path::PathBuf;

use redpoll_sys::lock::Lock;
use redpoll_sys::{atomic, text};

use crate::url::Url;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct ManagerFolder {
    dir: PathBuf,
}

impl ManagerFolder {
    pub(super) fn take(dir: PathBuf) -> Result<(Self, Lock)> {
        let folder = Self { dir: std::path::absolute(&dir).unwrap_or(dir) };
        atomic::make_private_folder(&folder.path("names"))?;
        let lock = Lock::try_take(&folder.path("lock"))?.ok_or_else(|| {
            Error::Invalid(format!("another manager is using {}", text::path(&folder.dir)))
        })?;
        Ok((folder, lock))
    }

    /// The path of a file that is for the manager alone.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.join("manager").join(name)
    }

    /// The files of the certificate and the key, which the first start makes.
    pub(super) fn certificate(&self) -> Result<(PathBuf, PathBuf)> {
        let (cert, key) = (self.path("certificate.pem"), self.path("key.pem"));
        if !cert.exists() {
            let make = || {
                let mut fields = rcgen::CertificateParams::new(["redpoll".into()])?;
                fields.distinguished_name.push(rcgen::DnType::CommonName, "redpoll");
                fields.not_before = rcgen::date_time_ymd(1970, 1, 1);
                fields.not_after = rcgen::date_time_ymd(9999, 12, 31);
                let pair = rcgen::KeyPair::generate()?;
                Ok::<_, rcgen::Error>((fields.self_signed(&pair)?.pem(), pair.serialize_pem()))
            };
            let texts = make()
                .map_err(|error| Error::Other(format!("cannot make a certificate: {error}")))?;
            // The key first: a certificate that is there has its key.
            atomic::write_private(&key, |file| file.write_all(texts.1.as_bytes()))?;
            atomic::write_private(&cert, |file| file.write_all(texts.0.as_bytes()))?;
        }
        Ok((cert, key))
    }

    pub(super) fn last_port(&self) -> Option<u16> {
        std::fs::read_to_string(self.path("port")).ok()?.trim().parse().ok()
    }

    pub(super) fn keep_port(&self, port: u16) -> Result<()> {
        Ok(atomic::write_private(&self.path("port"), |file| writeln!(file, "{port}"))?)
    }

    pub(super) fn url_file(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.url"))
    }

    pub(super) fn write_url(&self, name: &str, url: &Url) -> Result<()> {
        Ok(atomic::write_private(&self.url_file(name), |file| writeln!(file, "{}", url.reveal()))?)
    }
}
