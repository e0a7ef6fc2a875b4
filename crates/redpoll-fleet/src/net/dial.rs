//! Opens a socket, through the HTTP proxy that the environment names.

use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::net::TcpStream;
use tower::ServiceExt;

use crate::error::cause;
use crate::url::HostPort;
use crate::{Error, Result};

/// For all of a host's addresses together, and as long again for a proxy's answer.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn dial(address: &HostPort) -> Result<TcpStream> {
    let uri: Uri = format!("https://{address}")
        .parse()
        .map_err(|_| Error::Invalid(format!("{address} is no address")))?;
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(TIMEOUT));
    let Some(proxy) = Matcher::from_env().intercept(&uri) else {
        let failed =
            |error| Error::Unreachable(format!("cannot reach {address}: {}", cause(&error)));
        return Ok(connector.oneshot(uri).await.map_err(failed)?.into_inner());
    };
    // Its URI has no password.
    let way = format!("{address} through the proxy {} of HTTPS_PROXY", proxy.uri());
    if proxy.uri().scheme_str() != Some("http") {
        let why = "only http:// proxies work; set NO_PROXY to go around it";
        return Err(Error::Invalid(format!("cannot reach {way}: {why}")));
    }
    let tunnel = Tunnel::new(proxy.uri().clone(), connector);
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    match tokio::time::timeout(2 * TIMEOUT, tunnel.oneshot(uri)).await {
        Ok(Ok(socket)) => Ok(socket.into_inner()),
        Ok(Err(error)) => Err(Error::Unreachable(format!("cannot reach {way}: {}", cause(&error)))),
        Err(_) => Err(Error::Unreachable(format!("cannot reach {way}: it does not answer"))),
    }
}
