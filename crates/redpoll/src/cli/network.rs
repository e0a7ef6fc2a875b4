//! The flags for connecting to a manager and for listening, which several commands share.

use std::ffi::OsString;
use std::path::PathBuf;

use super::Result;
use crate::{Endpoint, Listen, ManagerSession};

#[derive(Clone, clap::Args)]
pub(super) struct ConnectFlags {
    /// The certificate authority to trust, in PEM, if the URL has no fingerprint [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Connect to this `redpoll proxy`, and not to the URL's address
    #[arg(long, value_name = "HOST:PORT")]
    via: Option<String>,
}

impl ConnectFlags {
    pub(super) fn endpoint(self, url: OsString) -> Result<Endpoint> {
        let endpoint = self.ca.into_iter().fold(Endpoint::new(url)?, Endpoint::ca);
        Ok(self.via.as_deref().into_iter().try_fold(endpoint, Endpoint::via)?)
    }
}

#[derive(clap::Args)]
pub(super) struct ManagerFlags {
    /// The manager's admin.url, or the URL in that file
    url: OsString,
    #[command(flatten)]
    connect: ConnectFlags,
}

impl ManagerFlags {
    pub(super) fn connect(self) -> Result<ManagerSession> {
        Ok(ManagerSession::connect(self.connect.endpoint(self.url)?)?)
    }
}

#[derive(clap::Args)]
pub(super) struct ListenFlags {
    /// The address to put in the URLs, if it differs from --listen, as behind NAT
    #[arg(long, value_name = "NAME:PORT")]
    advertise: Option<String>,
    /// Your own certificate and its chain, in PEM. The URLs then have no fingerprint
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The private key of --cert, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl ListenFlags {
    /// For a command whose `--listen` is optional.
    pub(super) fn listen_if_given(self, address: Option<String>) -> Result<Option<Listen>> {
        if address.is_none() && (self.advertise.is_some() || self.cert.is_some()) {
            return Err("--advertise and --cert need --listen".into());
        }
        Ok(address.map(|address| self.listen(address)))
    }

    pub(super) fn listen(self, address: String) -> Listen {
        let mut listen = Listen::new(address);
        (listen.advertise, listen.certificate) = (self.advertise, self.cert.zip(self.key));
        listen
    }
}
