//! Functions that users serve under names of their own, and call one at a time.

mod invocation;
mod library;
mod spread;
mod timing;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_sys::process::lock;
use redpoll_sys::{IoContext, text};
use redpoll_tensor::{Device, Value};

use crate::{Fault, Request};

pub(crate) use invocation::VERB;
pub use invocation::{Action, Arguments, CallError, Invocation};
pub use spread::spread;
pub use timing::{Measurement, Timing};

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

/// Runs a Python file.
pub type Importer = fn(&Path) -> Result<Box<dyn Module>, Fault>;

static DEVICE: Mutex<String> = Mutex::new(String::new());

/// What the function that is being called should compute on, as PyTorch names it.
pub fn current_device() -> String {
    let device = lock(&DEVICE);
    if device.is_empty() { "cpu".into() } else { device.clone() }
}

/// The part of a service that answers [`Invocation`]s.
#[derive(Clone, Default)]
pub struct Functions {
    /// The app's.
    pub own: BTreeMap<String, Arc<dyn Function>>,
    /// `None` in a program without Python.
    pub importer: Option<Importer>,
    modules: HashMap<PathBuf, Arc<dyn Module>>,
}

impl Functions {
    /// Whether `request` holds an invocation.
    pub fn is_meant(request: &Request<'_>) -> bool {
        request.function == VERB
    }

    /// Answers such a request.
    pub fn serve(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        let invocation = Invocation::from_value(request.argument)?;
        let Some(folder) = &invocation.folder else { return self.invoke(invocation) };
        // Hooks go on finding their files where the worker was started.
        let home = std::env::current_dir();
        std::env::set_current_dir(folder).cannot("enter", folder)?;
        let result = self.invoke(invocation);
        let _ = home.and_then(std::env::set_current_dir);
        result
    }

    fn invoke(&mut self, invocation: Invocation) -> Result<Value, Fault> {
        let Invocation { name, action, arguments, device, module, .. } = invocation;
        let function = match module {
            Some(path) => self.module(path)?.function(&name),
            None => self.own.get(&name).cloned(),
        };
        let hardware = device.parse().unwrap_or(Device::CPU);
        *lock(&DEVICE) = device;
        match (action, function) {
            (Action::Find, function) => Ok(function.is_some().into()),
            (Action::Call, Some(function)) => function.call(arguments, hardware),
            (Action::Time(timing), Some(function)) => {
                let seconds = function.time(arguments, hardware, &timing)?;
                Ok(Value::List(seconds.into_iter().map(Value::Float).collect()))
            }
            (_, None) => {
                Err(Fault::new("Error", &format!("there is no function {}", text::line(&name))))
            }
        }
    }

    fn module(&mut self, path: PathBuf) -> Result<Arc<dyn Module>, Fault> {
        if let Some(module) = self.modules.get(&path) {
            return Ok(module.clone());
        }
        let module = match (path.extension().is_some_and(|ending| ending == "py"), self.importer) {
            (true, Some(import)) => import(&path)?,
            (true, None) => {
                let why = "this worker has no Python, and loads only shared libraries";
                return Err(Fault::new("ImportError", why));
            }
            (false, _) => Box::new(library::Library::load(&path)?),
        };
        Ok(self.modules.entry(path).or_insert(module.into()).clone())
    }
}

/// A closure over positional arguments, as a function.
pub struct Closure<F>(pub F);

impl<F: Fn(&[Value]) -> Result<Value, Fault> + Send + Sync> Function for Closure<F> {
    fn call(&self, arguments: Arguments, _: Device) -> Result<Value, Fault> {
        self.0(&arguments.into_positional()?)
    }

    fn time(&self, arguments: Arguments, _: Device, timing: &Timing) -> Result<Vec<f64>, Fault> {
        let arguments = arguments.into_positional()?;
        timing.measure(|count| (0..count).try_for_each(|_| self.0(&arguments).map(drop)))
    }
}
