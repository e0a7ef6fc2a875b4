//! The manager that is built into a run.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use redpoll_sys::notice::Notify;
use redpoll_sys::process::{PerProcess, lock};
use redpoll_sys::{IoContext, atomic};

use crate::{Endpoint, Error, Listen, Manager, Result};

pub(super) struct StartedManager {
    pub(super) manager: Manager,
    pub(super) dir: PathBuf,
    address: String,
}

pub(super) struct EmbeddedManager {
    listen: Listen,
    log: Notify,
    started: Mutex<Option<Arc<StartedManager>>>,
}

impl EmbeddedManager {
    pub(super) fn new(listen: Listen, log: Notify) -> Self {
        Self { listen, log, started: Mutex::default() }
    }

    /// Starts the manager in `out`. One that is already serving is reused, so that its workers stay for the
    /// next run.
    pub(super) fn start(&self, out: &Path) -> Result<()> {
        // A notebook's cell makes its run anew while the last one is still there.
        static ALL: PerProcess<Vec<Weak<StartedManager>>> = PerProcess::new();
        let (mut all, mut own) = (ALL.lock(), lock(&self.started));
        own.take_if(|started| !started.dir.join("manager").exists());
        all.retain(|other| other.strong_count() > 0);
        let is_alike =
            |other: &Arc<StartedManager>| other.dir == out && other.address == self.listen.address;
        let started =
            match own.take().or_else(|| all.iter().filter_map(Weak::upgrade).find(is_alike)) {
                Some(started) => started,
                None => {
                    let log = self.log.clone();
                    let manager = Manager::start(&self.listen, out, move |line| log(line))?;
                    let address = self.listen.address.clone();
                    let started = Arc::new(StartedManager { manager, dir: out.into(), address });
                    all.push(Arc::downgrade(&started));
                    started
                }
            };
        let first = &own.insert(started).dir;
        if first != out {
            std::fs::create_dir_all(out).cannot("make the folder", out)?;
            for name in ["join.url", "admin.url"] {
                let Ok(url) = std::fs::read(first.join(name)) else { continue };
                atomic::write_private(&out.join(name), |file| file.write_all(&url))?;
            }
        }
        Ok(())
    }

    pub(super) fn started(&self) -> Result<Arc<StartedManager>> {
        let why = "a runner that listens has no manager until a run is made with it";
        lock(&self.started).clone().ok_or_else(|| Error::Invalid(why.into()))
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let started = self.started()?;
        Endpoint::new(started.dir.join("admin.url"))?.via(&started.manager.address())
    }
}
