//! Parses a manager's URL and address. No error here repeats its input, which may hold a token.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use redpoll_sys::text;

use crate::{Error, Result};

const SCHEME: &str = "redpoll://";

/// `HOST:PORT`, with brackets around an IPv6 address.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPort {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl FromStr for HostPort {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let parse = || {
            let (host, port) = given.rsplit_once(':')?;
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
                Some(inner) => inner.parse::<std::net::Ipv6Addr>().is_ok().then_some(inner)?,
                None => (!host.is_empty() && host.chars().all(is_plain)).then_some(host)?,
            };
            Some(Self { host: host.into(), port: port.parse().ok()? })
        };
        let form = "an address has the form HOST:PORT, as 127.0.0.1:7400 and [::1]:7400 do";
        parse().ok_or_else(|| Error::Invalid(form.into()))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// `redpoll://TOKEN@HOST:PORT/FINGERPRINT`.
#[derive(Clone)]
pub(crate) struct Url {
    pub(crate) token: String,
    pub(crate) address: HostPort,
    /// The SHA-256 of the certificate. Without it, authorities decide.
    pub(crate) fingerprint: Option<[u8; 32]>,
}

impl Url {
    fn parse(given: &str) -> Result<Self> {
        let refuse = |why: &str| {
            let form = "it has the form redpoll://TOKEN@HOST:PORT/FINGERPRINT";
            Error::Invalid(format!("the URL is not valid: {why}; {form}"))
        };
        let rest =
            given.trim().strip_prefix(SCHEME).ok_or_else(|| refuse("its scheme is wrong"))?;
        let is_token = |token: &str| token.bytes().all(|byte| byte.is_ascii_graphic());
        let parts = rest.split_once('@').filter(|(token, _)| !token.is_empty() && is_token(token));
        let (token, rest) = parts.ok_or_else(|| refuse("it has no token"))?;
        let (address, digits) = rest.split_once('/').unwrap_or((rest, ""));
        // OpenSSL prints colons between the bytes.
        let fingerprint =
            (!digits.is_empty()).then(|| hex::FromHex::from_hex(digits.replace(':', "")));
        Ok(Self {
            token: token.into(),
            address: address.parse().map_err(|_| refuse("its address is wrong"))?,
            fingerprint: fingerprint
                .transpose()
                .map_err(|_| refuse("its fingerprint is not 64 hex digits"))?,
        })
    }

    /// The whole URL, with the token.
    pub(crate) fn reveal(&self) -> String {
        let fingerprint = self.fingerprint.map(|bytes| format!("/{}", hex::encode(bytes)));
        format!("{SCHEME}{}@{}{}", self.token, self.address, fingerprint.unwrap_or_default())
    }
}

/// A manager or a listening worker, and the way to it. It is shown without its token.
#[derive(Clone)]
pub struct Endpoint {
    url: Url,
    /// The file that had the URL.
    file: Option<PathBuf>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) via: Option<HostPort>,
}

impl Endpoint {
    /// Reads a URL, or the file that holds one.
    pub fn new(url: impl AsRef<OsStr>) -> Result<Self> {
        let (path, given) = (Path::new(&url), url.as_ref().to_string_lossy());
        let (url, file) = match given.contains("://") || given.contains('@') && !path.exists() {
            true => (Url::parse(&given)?, None),
            false => (read(path)?, std::path::absolute(path).ok()),
        };
        Ok(Self { url, file, ca: None, via: None })
    }

    /// Trusts the authorities in the PEM file `ca`, and not the system's, if the URL has no fingerprint.
    pub fn ca(self, ca: impl Into<PathBuf>) -> Self {
        Self { ca: Some(ca.into()), ..self }
    }

    /// Connects to the gateway at `HOST:PORT`, and not to the URL's address.
    pub fn via(self, gateway: &str) -> Result<Self> {
        Ok(Self { via: Some(gateway.parse()?), ..self })
    }

    /// The URL that its file holds now. Without a readable file, the URL that it was made with.
    pub(crate) fn url(&self) -> Url {
        self.file.as_deref().and_then(|file| read(file).ok()).unwrap_or_else(|| self.url.clone())
    }
}

fn read(path: &Path) -> Result<Url> {
    if !path.is_file() {
        // The argument may be a bare token, so the error names it only if it looks like a path.
        let is_a_path = path.extension().is_some() || path.exists();
        let name = if is_a_path { text::path(path) } else { "that".into() };
        return Err(Error::Invalid(format!(
            "{name} is neither a URL nor a file: give a manager's join.url or admin.url, or its text"
        )));
    }
    let no_url = || Error::Invalid(format!("{} holds no URL", text::path(path)));
    Url::parse(&redpoll_store::url_in_file(path)?.ok_or_else(no_url)?)
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url().address.fmt(f)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({self})")
    }
}
