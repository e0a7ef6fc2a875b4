//! Sets up TLS for both ends, and decides which certificates a client trusts.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use redpoll_sys::text;
use redpoll_sys::tls::{
    authorities, certificates, private_key, provider, refused_certificate, verifier,
};
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::url::Url;
use crate::{Error, Result};

const VERSIONS: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];

/// The hash of fingerprints, secrets and tokens.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    hash
}

/// The server's side for the PEM files `cert` and `key`, and the certificate's fingerprint.
pub(crate) fn acceptor(cert: &Path, key: &Path) -> Result<(TlsAcceptor, [u8; 32])> {
    let (chain, secret) = (certificates(cert)?, private_key(key)?);
    let fingerprint = sha256(&chain[0]);
    let config = ServerConfig::builder_with_provider(provider()).with_protocol_versions(VERSIONS);
    let config =
        config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, secret));
    let mut config = config.map_err(|error| {
        let (cert, key) = (text::path(cert), text::path(key));
        Error::Invalid(format!("cannot use the certificate {cert} with the key {key}: {error}"))
    })?;
    (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"h2".into()], 0);
    Ok((Arc::new(config).into(), fingerprint))
}

/// The client's side. Without a fingerprint in `url`, `ca` or the system's authorities decide.
pub(crate) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    socket: S,
    url: &Url,
    ca: Option<&Path>,
) -> Result<TlsStream<S>> {
    let address = &url.address;
    let config = ClientConfig::builder_with_provider(provider()).with_protocol_versions(VERSIONS);
    let config = config.map_err(|error| Error::Other(format!("TLS can't be set up: {error}")))?;
    let verifier = url.fingerprint.map(pinned).map_or_else(|| authorities(ca), Ok)?;
    let mut config =
        config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let name = ServerName::try_from(address.host.clone())
        .map_err(|_| Error::Invalid(format!("{address} is no address")))?;
    TlsConnector::from(Arc::new(config)).connect(name, socket).await.map_err(|error| {
        let why = match refused_certificate(&error) {
            Some(_) if url.fingerprint.is_some() => {
                "its certificate does not have the URL's fingerprint. Is the URL another manager's?"
                    .into()
            }
            Some(why) => why,
            // The system accepts connections for a listener that can't take them.
            None if error.kind() == ErrorKind::TimedOut => {
                let causes = "It may be stopped, or out of open files: see its log";
                return Error::Unreachable(format!("{address} does not answer: {error}. {causes}"));
            }
            None => return Error::Unreachable(format!("cannot speak TLS with {address}: {error}")),
        };
        Error::Untrusted(format!("{address} is not trusted: {why}"))
    })
}

/// Trusts one certificate, whatever its names and dates: a device's clock can be years off.
fn pinned(fingerprint: [u8; 32]) -> Arc<dyn ServerCertVerifier> {
    verifier(move |certificate, _, _, _| match sha256(certificate) == fingerprint {
        true => Ok(()),
        false => Err(CertificateError::ApplicationVerificationFailure.into()),
    })
}
