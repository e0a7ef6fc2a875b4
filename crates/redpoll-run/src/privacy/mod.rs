//! A run's privacy: its terms, its ledger, and what its checkpoint keeps of both.
//!
//! The calls that are made under those terms are in `server/protected/`.

mod ledger;
mod progress;
mod settle;

pub(crate) use ledger::{CallRecord, LEDGER, RunLedger, RunPrivacy, SavedLists};
pub(crate) use progress::PrivacyProgress;
pub(crate) use settle::{TermsContext, check_strategy, settle};
