//! Checks a request's token, or without a token that it was sent to localhost.

use std::io::Write;
use std::net::IpAddr;
use std::path::Path;

use http::{HeaderMap, StatusCode, header};
use redpoll_fleet::serving::sha256;
use redpoll_fleet::{Error, Result};
use redpoll_store::Id;
use redpoll_sys::{IoContext, atomic, text};

use crate::http_error::HttpError;

const MIN_TOKEN_LEN: usize = 16;

/// The token in the file at `path`, which is made if it is not there.
pub(crate) fn token(path: &Path) -> Result<String> {
    if !path.exists() {
        let token = Id::new().map_err(|error| Error::Other(error.to_string()))?;
        let folder = atomic::folder_of(path);
        std::fs::create_dir_all(folder).cannot("make the folder", folder)?;
        atomic::write_private(path, |file| writeln!(file, "{token}"))?;
    }
    let bytes = std::fs::read(path).cannot("read", path)?;
    let (content, _) = text::decode(&bytes);
    let token = content.trim();
    if token.len() < MIN_TOKEN_LEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Invalid(format!(
            "{} holds no token: that is one word of {MIN_TOKEN_LEN} or more ASCII characters",
            text::path(path)
        )));
    }
    Ok(token.into())
}

pub(crate) fn check(token: Option<&str>, headers: &HeaderMap) -> Result<(), HttpError> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let Some(token) = token else {
        // This stops DNS rebinding, in which a web site points its own name at 127.0.0.1.
        let why =
            "without a token, this is served only as localhost: give the dashboard a token file";
        let refusal = || HttpError(StatusCode::FORBIDDEN, why.into());
        return is_loopback(header(header::HOST)).then_some(()).ok_or_else(refusal);
    };
    let shown = header(header::AUTHORIZATION).strip_prefix("Bearer ").unwrap_or_default();
    // Hashes are compared, so that the time taken reveals nothing of the token.
    match sha256(shown.as_bytes()) == sha256(token.as_bytes()) {
        true => Ok(()),
        false => {
            Err(HttpError(StatusCode::UNAUTHORIZED, "this needs the dashboard's token".into()))
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<http::uri::Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
