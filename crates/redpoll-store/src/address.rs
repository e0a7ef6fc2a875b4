//! Parses a store's URL or path. No error here repeats its input, which may hold a password.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use redpoll_sys::{IoContext, text};

use crate::{Error, Result};

const SCHEMES: [&str; 4] = ["redis", "rediss", "valkey", "valkeys"];
const FORMS: &str = "give a directory, redis://HOST:PORT, rediss://HOST:PORT for TLS, or \
                     redis+cluster://HOST:PORT,HOST:PORT";
const PREFIX: &str = "redpoll";

/// A directory, a Redis or a Redis cluster. It is shown without its user and password.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) StoreLocation);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum StoreLocation {
    Directory(PathBuf),
    Redis(Box<RedisUrl>),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct RedisUrl {
    pub(crate) tls: bool,
    pub(crate) cluster: bool,
    pub(crate) nodes: Vec<Node>,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) db: u16,
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Address {
    /// Reads a URL, the path of a directory, or the path of a file that holds a URL.
    pub fn parse(given: impl AsRef<OsStr>) -> Result<Self> {
        let (path, text) = (Path::new(&given), given.as_ref().to_string_lossy());
        if text.contains("://") {
            return Self::from_url(text.trim());
        }
        if path.is_file() {
            let no_url = || refuse(&format!("{} is a file, and holds no URL", text::path(path)));
            return Self::from_url(&url_in_file(path)?.ok_or_else(no_url)?);
        }
        if text.is_empty() || (!path.exists() && is_a_mistyped_url(&text)) {
            return Err(refuse(FORMS));
        }
        Self::directory(path)
    }

    fn directory(path: &Path) -> Result<Self> {
        Ok(Self(StoreLocation::Directory(
            std::path::absolute(path).cannot("use the folder", path)?,
        )))
    }

    fn from_url(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if scheme == "file" {
            let path = rest.strip_prefix("localhost").unwrap_or(rest);
            return match path.starts_with('/') {
                true => Self::directory(&decoded_path(path)),
                false => Err(refuse("a file URL has the form file:///PATH")),
            };
        }
        let plain = scheme.strip_suffix("+cluster").unwrap_or(&scheme);
        if !SCHEMES.contains(&plain) {
            return Err(refuse(FORMS));
        }
        let (tls, cluster) = (matches!(plain, "rediss" | "valkeys"), plain != scheme);
        let (prefix, timeout) = (PREFIX.into(), Duration::from_secs(30));
        let mut url = RedisUrl { tls, cluster, prefix, timeout, ..RedisUrl::default() };
        url.read(rest).map_err(refuse)?;
        Ok(Self(StoreLocation::Redis(url.into())))
    }
}

/// The URL that is all of the file at `path`, however an editor has saved it.
pub fn url_in_file(path: &Path) -> redpoll_sys::Result<Option<String>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).cannot("open", path)?;
    file.take(64 << 10).read_to_end(&mut bytes).cannot("read", path)?;
    let (text, _) = text::decode(&bytes);
    let url = text.trim();
    Ok((url.contains("://") && !url.contains('\n')).then(|| url.to_owned()))
}

fn refuse(why: &str) -> Error {
    Error::Invalid(format!("the store is not valid: {why}"))
}

/// Whether `text` looks like a URL with a typo. Making a folder of that name would hide the
/// mistake, and could show a password.
fn is_a_mistyped_url(text: &str) -> bool {
    let text = text.trim().to_ascii_lowercase();
    let has_a_port = |text: &str| {
        let first = text.split('/').next().unwrap_or_default();
        first.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    let schemes = [text.split_once(':'), text.split_once("//")].into_iter().flatten();
    schemes
        .map(|(scheme, _)| scheme.trim_end_matches("+cluster"))
        .any(|scheme| SCHEMES.contains(&scheme))
        || has_a_port(&text)
        || text
            .rsplit_once('@')
            .is_some_and(|(login, host)| login.contains(':') && has_a_port(host))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn decoded_path(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}

impl RedisUrl {
    fn read(&mut self, rest: &str) -> Result<(), &'static str> {
        // Split at the last @, so that a password may hold @, /, ? and # without escapes.
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));
        [self.user, self.password] =
            [user, password].map(|text| (!text.is_empty()).then(|| decoded(text)));
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (nodes, db) = rest.split_once('/').unwrap_or((rest, ""));
        self.nodes =
            nodes.split(',').map(Node::parse).collect::<Option<_>>().ok_or(
                "its server must have the form HOST or HOST:PORT, after any USER:PASSWORD@",
            )?;
        if !db.is_empty() {
            self.set("db", db.trim_end_matches('/'))?;
        }
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            self.set(name, value)?;
        }
        if self.nodes.len() > 1 && !self.cluster {
            Err("several servers need redis+cluster://")
        } else if self.cluster && self.db != 0 {
            Err("a cluster has only database 0; ?prefix= keeps uses apart")
        } else if !self.tls && (self.ca.is_some() || self.cert.is_some()) {
            Err("certificates need rediss://")
        } else if self.cert.is_some() != self.key.is_some() {
            Err("cert and key go together")
        } else {
            Ok(())
        }
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let path = || std::path::absolute(decoded_path(value)).map_err(|_| "a path is empty");
        match name {
            "db" => self.db = value.parse().map_err(|_| "its database must be a number")?,
            "ca" => self.ca = Some(path()?),
            "cert" => self.cert = Some(path()?),
            "key" => self.key = Some(path()?),
            "prefix" if is_plain(&decoded(value), "._-:") => self.prefix = decoded(value),
            "prefix" => return Err("a prefix has letters, digits and . _ - :"),
            "timeout" => {
                let seconds = value.parse().ok().filter(|s| (0.1..=86_400.0).contains(s));
                self.timeout = Duration::from_secs_f64(
                    seconds.ok_or("its timeout must be from 0.1 to 86400 seconds")?,
                );
            }
            _ => return Err("its options are db, prefix, timeout, ca, cert and key"),
        }
        Ok(())
    }
}

fn is_plain(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

impl Node {
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once(']').filter(|(host, _)| is_plain(host, ":.%"))?,
            None => Some(text.split_at(text.find(':').unwrap_or(text.len())))
                .filter(|(host, _)| is_plain(host, "._-"))?,
        };
        let port = if port.is_empty() { 6379 } else { port.strip_prefix(':')?.parse().ok()? };
        Some(Self { host: host.into(), port })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match text::line(&self.host) {
            host if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = match &self.0 {
            StoreLocation::Directory(path) => return f.write_str(&text::path(path)),
            StoreLocation::Redis(url) => url,
        };
        let nodes: Vec<_> = url.nodes.iter().map(Node::to_string).collect();
        let scheme = if url.tls { "rediss" } else { "redis" };
        write!(f, "{scheme}{}://{}", if url.cluster { "+cluster" } else { "" }, nodes.join(","))?;
        if url.db != 0 {
            write!(f, "/{}", url.db)?;
        }
        if url.prefix != PREFIX {
            write!(f, "?prefix={}", url.prefix)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_read_as_people_write_it_and_never_shown() {
        for (given, user, password, shown) in [
            ("redis://h", None, None, "redis://h:6379"),
            ("redis://:p@ss/w?r#d@h:1/2", None, Some("p@ss/w?r#d"), "redis://h:1/2"),
            (" VALKEYS://ann:a%40b:c@[::1]:7/\n", Some("ann"), Some("a@b:c"), "rediss://[::1]:7"),
            ("redis+cluster://pw@a,b:2", None, Some("pw"), "redis+cluster://a:6379,b:2"),
            ("redis://h?db=3&prefix=x:y", None, None, "redis://h:6379/3?prefix=x:y"),
        ] {
            let address = Address::parse(given).unwrap();
            assert_eq!(format!("{address:?}"), shown);
            let StoreLocation::Redis(url) = address.0 else { panic!("{given} is no Redis") };
            assert_eq!((url.user.as_deref(), url.password.as_deref()), (user, password));
        }
    }

    #[test]
    fn a_mistake_is_refused_without_being_repeated() {
        for given in [
            "redis:/:secret@h",
            "redis//:secret@h",
            "rdis/:secret@h:1",
            "redis://:secret",
            "redis://h:secret",
            "redis://h?password=secret",
            "redis://h/secret",
            "reddis://:secret@h",
            ":secret@h:6379",
            "secret:6379",
            "redis://:secret@a,b",
            "redis+cluster://:secret@a/1",
            "redis://:secret@h?ca=x",
            "redis://h?prefix={secret}",
            "file://secret/x",
            "",
        ] {
            let error = Address::parse(given).unwrap_err().to_string();
            assert!(error.contains("not valid") && !error.contains("secret"), "{given}: {error}");
        }
    }
}
