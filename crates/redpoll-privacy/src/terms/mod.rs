//! What a run promises, as its user gives it and as it is settled, and what a worker demands.

mod budget;
pub mod options;
mod policy;
mod privacy;
mod run;
mod secure;

pub use budget::{PrivacyBudget, Unit};
pub use policy::{CallKind, SitePolicy};
pub(crate) use privacy::{CLIPS, check_clip};
pub use privacy::{Clip, NoiseTerms, Privacy};
pub use run::{Participation, PrivacyTerms};
pub use secure::{MinSites, RequireSecure, Secure, SecureTerms};
