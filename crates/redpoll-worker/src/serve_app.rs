//! The methods of an [`App`] that turn it into a service, in a child or in this process.

use std::sync::Arc;

use redpoll_aggregate::UserError;
use redpoll_tensor::Value;

use crate::child::{self, Code};
use crate::client::{guarded, service};
use crate::functions::Closure;
use crate::{App, Error, Result};

impl App {
    /// Serves `function` under `name` to those who lease the worker.
    pub fn function(
        mut self,
        name: impl Into<String>,
        function: impl Fn(&[Value]) -> Result<Value, UserError> + Send + Sync + 'static,
    ) -> Self {
        let call = move |arguments: &[Value]| guarded(|| function(arguments));
        self.functions.own.insert(name.into(), Arc::new(Closure(call)));
        self
    }

    /// Call this first in `main`. Hooks run in this same program, started again: there, this serves
    /// the app and never returns.
    pub fn serve_if_worker(&self) {
        if child::is_unprepared_child() {
            let served = child::serve(|_| Ok(service(self.clone())));
            std::process::exit(served.map_or_else(
                |error| {
                    eprintln!("error: {error}");
                    1
                },
                |()| 0,
            ));
        }
    }

    /// How a worker runs the app: in a child, or `in_process`.
    #[doc(hidden)]
    pub fn code(&self, in_process: bool) -> Result<Code> {
        if !in_process {
            return self.program().map(Code::Program).map_err(Error::Start);
        }
        let app = self.clone();
        Ok(Code::Here(Arc::new(move || service(app.clone()))))
    }
}
