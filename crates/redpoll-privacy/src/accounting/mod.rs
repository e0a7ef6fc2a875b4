//! From the noise that has been used to an ε that is never too low, and the ledger of a worker.

mod charges;
mod composition;
mod gaussian;
mod ledger;
mod loss_distribution;

pub use charges::{Charge, DEFAULT_DELTA, MAX_CHARGES, add_charge, epsilon, epsilon_of, noise};
pub(crate) use charges::{check_delta, check_epsilon};
pub use ledger::{Account, Spending, WorkerLedger};
