//! Functions that users serve under names of their own, and call one at a time.

mod function;
mod invocation;
mod library;
mod registry;
mod spread;
mod timing;

pub(crate) use function::Closure;
pub use function::{Function, Module};
pub use invocation::{Action, Arguments, Invocation};
pub use registry::{Functions, Importer, current_device};
pub use spread::spread;
pub use timing::{Measurement, Timing};
