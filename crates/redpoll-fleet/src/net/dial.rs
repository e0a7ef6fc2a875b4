//! Opens a socket, through the HTTP or SOCKS proxy that the environment names.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::{Service, ServiceExt};

use crate::error::cause;
use crate::url::HostPort;
use crate::{Error, Result};

/// For all of a host's addresses together, and as long again for a proxy's answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Of each list, the first variable that is not empty counts.
const PROXY_VARIABLES: &[&str] = &["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
const EXEMPTION_VARIABLES: &[&str] = &["NO_PROXY", "no_proxy"];
const SOCKS_PORT: u16 = 1080;

pub(crate) async fn dial(address: &HostPort) -> Result<TcpStream> {
    let uri = uri_of(address)?;
    let unreachable = |way: &str, why| Error::Unreachable(format!("cannot reach {way}: {why}"));
    let Some((variable, url)) = first_variable(PROXY_VARIABLES).filter(|_| !is_exempt(&uri)) else {
        let socket = connect(connector(), uri).await;
        return socket.map_err(|why| unreachable(&address.to_string(), why));
    };
    let proxy = Matcher::builder().all(url).build().intercept(&uri);
    let Some(proxy) = proxy.filter(|proxy| proxy.uri().scheme_str() != Some("https")) else {
        // The variable may hold a password, so it is not shown.
        return Err(Error::Invalid(format!(
            "cannot reach {address}: {variable} must be a URL that starts with http://, socks5://, \
             socks5h://, socks4:// or socks4a://; set NO_PROXY to go around it"
        )));
    };
    // The proxy's URI has no password, so it may be shown.
    let way = format!("{address} through the proxy {} of {variable}", proxy.uri());
    let socket = tokio::time::timeout(2 * TIMEOUT, through(&proxy, address, uri)).await;
    let socket = socket.unwrap_or_else(|_| Err("it does not answer".into()));
    socket.map_err(|why| unreachable(&way, why))
}

fn uri_of(address: impl std::fmt::Display) -> Result<Uri> {
    let uri = format!("https://{address}").parse();
    uri.map_err(|_| Error::Invalid(format!("{address} is no address")))
}

/// The name and the value of the first of these variables that is not empty.
fn first_variable(names: &[&'static str]) -> Option<(&'static str, String)> {
    let mut values = names.iter().filter_map(|name| Some((*name, std::env::var(name).ok()?)));
    values.find(|(_, value)| !value.trim().is_empty())
}

fn is_exempt(uri: &Uri) -> bool {
    let Some((_, hosts)) = first_variable(EXEMPTION_VARIABLES) else { return false };
    // The matcher applies `*` to names only, and not to IP addresses.
    hosts.split(',').any(|host| host.trim() == "*")
        || Matcher::builder().all("http://proxy").no(hosts).build().intercept(uri).is_none()
}

fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(TIMEOUT));
    connector
}

async fn connect(
    connector: impl Service<Uri, Response = TokioIo<TcpStream>, Error: std::error::Error>,
    uri: Uri,
) -> Result<TcpStream, String> {
    connector.oneshot(uri).await.map(TokioIo::into_inner).map_err(|error| cause(&error))
}

async fn through(proxy: &Intercept, address: &HostPort, uri: Uri) -> Result<TcpStream, String> {
    let scheme = proxy.uri().scheme_str().unwrap_or_default();
    if scheme == "http" {
        let tunnel = Tunnel::new(proxy.uri().clone(), connector());
        let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
        return connect(tunnel, uri).await;
    }
    // As in curl, socks5h and socks4a leave names to the proxy, and the others look them up here.
    let uri = if scheme.ends_with(['h', 'a']) { uri } else { looked_up(address).await? };
    let (host, port) = (proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16());
    let at = uri_of(format!("{host}:{}", port.unwrap_or(SOCKS_PORT))).map_err(|e| e.to_string())?;
    // The SOCKS clients hide why the proxy itself can't be reached, so they are handed its socket.
    let mut socket = Some(TokioIo::new(connect(connector(), at.clone()).await?));
    let mut take = move || socket.take().ok_or(io::Error::from(io::ErrorKind::NotConnected));
    let connected = tower::service_fn(move |_: Uri| std::future::ready(take()));
    if scheme.starts_with("socks4") {
        return connect(SocksV4::new(at, connected), uri).await;
    }
    let socks = SocksV5::new(at, connected);
    match proxy.raw_auth() {
        Some((user, password)) => connect(socks.with_auth(user.into(), password.into()), uri).await,
        None => connect(socks, uri).await,
    }
}

async fn looked_up(address: &HostPort) -> Result<Uri, String> {
    let found = tokio::net::lookup_host((address.host.as_str(), address.port)).await;
    let found = found.map_err(|error| cause(&error))?.min_by_key(SocketAddr::is_ipv6);
    uri_of(found.ok_or("it has no address")?).map_err(|error| error.to_string())
}
