//! The hosts in one of a cluster's processes. Each lives while a task that prepared it does.

use std::collections::{HashMap, HashSet};

/// A job and a worker, since several workers may share a process.
pub type HostKey = (String, String);

/// Hosts of type `H`, each with the names of the tasks that keep it alive.
pub struct LiveHosts<H>(HashMap<HostKey, (H, HashSet<String>)>);

impl<H> Default for LiveHosts<H> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<H> LiveHosts<H> {
    /// The host, unless it has ended or was never prepared.
    pub fn get(&self, key: &HostKey) -> Option<&H> {
        self.0.get(key).map(|(host, _)| host)
    }

    /// Has `task` keep the host alive, and returns that host. If there is none, `new` becomes it.
    pub fn keep_alive(&mut self, key: HostKey, task: String, new: Option<H>) -> Option<&H> {
        if let Some(new) = new {
            self.0.entry(key.clone()).or_insert((new, HashSet::new()));
        }
        let (host, tasks) = self.0.get_mut(&key)?;
        tasks.insert(task);
        Some(host)
    }

    /// The tasks that keep the host alive.
    pub fn tasks(&self, key: &HostKey) -> Vec<String> {
        self.0.get(key).map(|(_, tasks)| tasks.iter().cloned().collect()).unwrap_or_default()
    }

    /// Drops the `released` tasks. If none is left, removes the host and returns it to be closed.
    pub fn forget_tasks(&mut self, key: &HostKey, released: &[String]) -> Option<H> {
        let (_, tasks) = self.0.get_mut(key)?;
        tasks.retain(|task| !released.contains(task));
        if tasks.is_empty() { self.0.remove(key).map(|(host, _)| host) } else { None }
    }
}
