//! What can be served under a name, and what can hold such functions.

use std::sync::Arc;

use redpoll_tensor::{Device, Value};

use super::{Arguments, Timing};
use crate::Fault;

/// Something to call.
pub trait Function: Send + Sync {
    /// Calls it once.
    fn call(&self, arguments: Arguments, device: Device) -> Result<Value, Fault>;

    /// Converts the arguments, and then has `timing` measure calls with them.
    fn time(
        &self,
        arguments: Arguments,
        device: Device,
        timing: &Timing,
    ) -> Result<Vec<f64>, Fault>;
}

/// Functions by name, in a file that a user has sent.
pub trait Module: Send + Sync {
    /// The one called `name`.
    fn function(&self, name: &str) -> Option<Arc<dyn Function>>;
}

/// A closure over positional arguments, as a function.
pub(crate) struct Closure<F>(pub(crate) F);

impl<F: Fn(&[Value]) -> Result<Value, Fault> + Send + Sync> Function for Closure<F> {
    fn call(&self, arguments: Arguments, _: Device) -> Result<Value, Fault> {
        self.0(&arguments.into_positional()?)
    }

    fn time(&self, arguments: Arguments, _: Device, timing: &Timing) -> Result<Vec<f64>, Fault> {
        let arguments = arguments.into_positional()?;
        timing.measure(|count| (0..count).try_for_each(|_| self.0(&arguments).map(drop)))
    }
}
