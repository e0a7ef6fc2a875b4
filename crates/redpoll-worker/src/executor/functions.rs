//! Calls the functions of a worker's own apps, and of the modules that its users upload.

use redpoll_sys::text;

use super::state::{Executor, LOADING};
use crate::child::{IsWanted, Supervisor};
use crate::functions::Invocation;
use crate::{Outcome, Result};

impl Executor {
    /// The names of its own apps' functions. Those of shipped apps are not served.
    pub fn functions(&self) -> Vec<String> {
        let names = self.apps.own().iter().flat_map(|app| app.description.functions.clone());
        names.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Uses a function of an app's, or of a module's.
    pub fn invoke(
        &mut self,
        mut invocation: Invocation,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if invocation.device.is_empty() {
            invocation.device = self.worker.device.clone();
        }
        let Some(modules) = &mut self.modules else {
            // The app runs in this process, whose working folder must stay as it is.
            invocation.folder = None;
            return self.invoke_own(invocation, is_wanted);
        };
        if invocation.module.is_none() {
            return self.invoke_own(invocation, is_wanted);
        }
        // Nothing is redacted: whoever may send code can read all that a failure could tell.
        match (!modules.is_idle()).then(|| modules.load(is_wanted)).transpose()? {
            None | Some(Some(Outcome::Returned(_))) => invocation.perform(modules, is_wanted),
            Some(failed) => Ok(failed),
        }
    }

    fn invoke_own(
        &mut self,
        invocation: Invocation,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        let mut own = self.apps.own().iter();
        let index = own.position(|app| app.description.functions.contains(&invocation.name));
        let index = index.unwrap_or_default();
        if !self.apps.all[index].copies.current.app.is_idle() {
            let loaded = self.load(index, is_wanted)?;
            if !matches!(loaded, Some(Outcome::Returned(_))) {
                return Ok(self.redact(LOADING, loaded));
            }
        }
        let name = text::line(&invocation.name);
        let outcome =
            invocation.perform(&mut self.apps.all[index].copies.current.app, is_wanted)?;
        Ok(self.redact(&name, outcome))
    }

    /// Ends the process of the modules, and all that it has started.
    pub fn unload_modules(&mut self) {
        self.modules.iter_mut().for_each(Supervisor::stop);
    }
}
