//! Finds the function that an invocation names, in the app or in a module, and calls it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_sys::process::lock;
use redpoll_sys::{IoContext, text};
use redpoll_tensor::{Device, Value};

use super::{Action, Function, Invocation, Module, library};
use crate::service::INVOKE;
use crate::{Fault, Request};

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
    /// The app's own functions.
    pub own: BTreeMap<String, Arc<dyn Function>>,
    /// `None` in a program without Python.
    pub importer: Option<Importer>,
    modules: HashMap<PathBuf, Arc<dyn Module>>,
}

impl Functions {
    /// Whether `request` holds an invocation.
    pub(crate) fn is_invocation(request: &Request<'_>) -> bool {
        request.function == INVOKE
    }

    /// Answers a request that holds an invocation.
    pub(crate) fn serve(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        let invocation = Invocation::from_value(request.argument)?;
        let Some(folder) = &invocation.folder else { return self.invoke(invocation) };
        // Hooks go on finding their files where the worker was started.
        let before = std::env::current_dir();
        std::env::set_current_dir(folder).cannot("enter", folder)?;
        let result = self.invoke(invocation);
        let _ = before.and_then(std::env::set_current_dir);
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
