//! What every use of TLS shares: the ciphers, and PEM files.

use std::path::Path;
use std::sync::Arc;

use redpoll_tensor::{Data, Error, Result, text};
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The ciphers.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum keys, but builds for any device")]
    rustls::crypto::ring::default_provider().into()
}

/// The authorities in the file `ca`, or else the system's.
pub fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

/// Those in the file at `path`; at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = Data::open(path)?.to_vec()?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(&pem).map_while(Result::ok).collect();
    if found.is_empty() { Err(lacks(path, "certificate")) } else { Ok(found) }
}

/// The one in the file at `path`.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&Data::open(path)?.to_vec()?)
        .map_err(|_| lacks(path, "unencrypted private key"))
}

fn lacks(path: &Path, what: &str) -> Error {
    Error::Invalid(format!("{} holds no {what} in PEM", text::path(path)))
}
