//! Whom a connection trusts.

use std::path::Path;
use std::sync::Arc;

use redpoll_store::tls::{certificates, private_key, provider, roots};
use redpoll_tensor::text;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
};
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
    let mut config = match url.fingerprint {
        Some(fingerprint) => {
            let algorithms = provider().signature_verification_algorithms;
            config
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(Pinned { fingerprint, algorithms }))
        }
        None => config.with_root_certificates(roots(ca)?),
    }
    .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let name = ServerName::try_from(address.host.clone())
        .map_err(|_| Error::Invalid(format!("{address} is no address")))?;
    TlsConnector::from(Arc::new(config)).connect(name, socket).await.map_err(|error| {
        let why = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) if url.fingerprint.is_some() => {
                "its certificate does not have the URL's fingerprint. Is the URL another manager's?".into()
            }
            Some(rustls::Error::InvalidCertificate(why)) => {
                format!("its certificate is refused ({why}). Give its authority as ca, or a URL with a fingerprint")
            }
            _ => return Error::Unreachable(format!("cannot speak TLS with {address}: {error}")),
        };
        Error::Untrusted(format!("{address} is not trusted: {why}"))
    })
}

/// Trusts one certificate, whatever its names and dates: a device's clock can be years off.
#[derive(Debug)]
struct Pinned {
    fingerprint: [u8; 32],
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match sha256(certificate) == self.fingerprint {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
