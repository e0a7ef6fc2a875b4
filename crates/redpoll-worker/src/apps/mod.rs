//! Which code an app is, and how it gets from a run to a site.
//!
//! A `manifest` lists an app's files with their hashes, and its own hash is the app's digest. An `offer`
//! adds the files' bytes. A site keeps offers and approvals in its apps `folder`. By their `identity`, a
//! worker and a run agree on which of the worker's apps is to serve.

mod folder;
mod identity;
mod manifest;
mod names;
mod offer;

pub use folder::{Approval, AppsFolder, StoredApp};
pub(crate) use identity::shortened;
pub use identity::{AppChoice, AppIdentity, Obstacle, RunHeader, ServedApps, short_digest};
pub use manifest::{AppSource, Manifest};
pub use offer::{AppSignature, Offer};
