//! Who makes a call to the manager.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::tokens::Credential;

/// Who makes a call.
#[derive(Clone)]
pub(crate) struct RpcCaller {
    /// `None` within the manager's process.
    pub(super) credential: Option<Arc<Credential>>,
    pub(super) connection: u64,
    pub(super) address: String,
    /// The call counts against its connection for as long as this lasts.
    pub(super) _permit: Option<Arc<OwnedSemaphorePermit>>,
}

impl RpcCaller {
    pub(crate) fn local() -> Self {
        Self { credential: None, connection: 0, address: "this process".into(), _permit: None }
    }
}
