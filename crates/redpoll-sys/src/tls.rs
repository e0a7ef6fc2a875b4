//! What every use of TLS shares: the ciphers, whom to trust, and PEM files.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::{Error, IoContext, Result, text};

/// The ciphers.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum keys, but builds for any device")]
    rustls::crypto::ring::default_provider().into()
}

/// A verifier that trusts the certificates in the file `ca`, or else the system's, and what they
/// have signed. Either way a server's certificate must be in date, and name the host.
pub fn authorities(ca: Option<&Path>) -> Result<Arc<dyn ServerCertVerifier>> {
    let trusted = match ca {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let algorithms = provider().signature_verification_algorithms.all;
    Ok(verifier(move |certificate, chain, name, now| {
        let parsed = ParsedCertificate::try_from(certificate)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, algorithms) {
            // `openssl req -x509` marks its certificates as authorities. webpki objects to the mark
            // only after it has checked the dates.
            Err(rustls::Error::InvalidCertificate(why)) if is_marked_as_authority(&why) => {
                if !trusted.contains(certificate) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            other => other?,
        }
        verify_server_name(&parsed, name)
    }))
}

fn is_marked_as_authority(why: &CertificateError) -> bool {
    let CertificateError::Other(other) = why else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// If a handshake has failed over the server's certificate: why, and what to do.
pub fn refused_certificate(error: &io::Error) -> Option<String> {
    use CertificateError::*;
    let rustls::Error::InvalidCertificate(why) = error.get_ref()?.downcast_ref()? else {
        return None;
    };
    let advice = match why {
        NotValidForName | NotValidForNameContext { .. } => {
            "It must have the URL's host in its subjectAltName; a common name (CN) does not count"
        }
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
            "Renew it, or set this machine's clock"
        }
        _ => {
            "Give its authority as ca, or the certificate itself if it is self-signed. One that an authority has signed must not have CA:TRUE"
        }
    };
    Some(format!("its certificate is refused ({}). {advice}", text::line(&why.to_string())))
}

/// Trusts a server that holds the key of a certificate which passes `check`. The arguments of
/// `check` are the certificate, the rest of its chain, the host and the time.
pub fn verifier(
    check: impl Fn(
        &CertificateDer<'_>,
        &[CertificateDer<'_>],
        &ServerName<'_>,
        UnixTime,
    ) -> Result<(), rustls::Error>
    + Send
    + Sync
    + 'static,
) -> Arc<dyn ServerCertVerifier> {
    let algorithms = provider().signature_verification_algorithms;
    Arc::new(Verifier { check: Box::new(check), algorithms })
}

type Check = dyn Fn(
        &CertificateDer<'_>,
        &[CertificateDer<'_>],
        &ServerName<'_>,
        UnixTime,
    ) -> Result<(), rustls::Error>
    + Send
    + Sync;

struct Verifier {
    check: Box<Check>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        (self.check)(certificate, chain, name, now).map(|()| ServerCertVerified::assertion())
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

/// The certificates in the PEM file at `path`. Fails if there are none.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read(path)?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(&pem).map_while(Result::ok).collect();
    if found.is_empty() { Err(lacks(path, "certificate")) } else { Ok(found) }
}

/// The private key in the PEM file at `path`.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&read(path)?).map_err(|_| lacks(path, "unencrypted private key"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    // Opening a pipe would wait for a writer.
    if !std::fs::metadata(path).cannot("open", path)?.is_file() {
        return Err(Error::invalid("not a regular file").in_file(path));
    }
    std::fs::read(path).cannot("open", path)
}

fn lacks(path: &Path, what: &str) -> Error {
    Error::Invalid(format!("{} holds no {what} in PEM", text::path(path)))
}
