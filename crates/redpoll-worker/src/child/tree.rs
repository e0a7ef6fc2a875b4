//! Finds and ends what a child has started outside its process group, on systems that have `/proc`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::launch::FOLDER;

/// A process, and when it was started, which tells it from a later one with the same id.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Descendant {
    id: Pid,
    started: u64,
}

impl Descendant {
    /// The process with this id, and its parent's id.
    fn with_id(id: Pid) -> Option<(Self, Option<Pid>)> {
        let status = fs::read(format!("/proc/{}/stat", id.as_raw_pid())).ok()?;
        let status = String::from_utf8_lossy(&status);
        let mut fields = status.rsplit_once(") ")?.1.split(' ');
        let parent = parse_id(fields.nth(1)?);
        Some((Self { id, started: fields.nth(17)?.parse().ok()? }, parent))
    }

    pub(super) fn kill(self) {
        if Self::with_id(self.id).is_some_and(|(now, _)| now == self) {
            let _ = kill_process(self.id, Signal::KILL);
        }
    }
}

/// The descendants of `root`, and the orphans whose [`FOLDER`] is `folder`, with their descendants.
pub(super) fn descendants(root: Pid, folder: &Path) -> Vec<Descendant> {
    let mark = [FOLDER.as_bytes(), b"=", folder.as_os_str().as_encoded_bytes()].concat();
    let (mut children, mut found) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let id = entry.file_name().to_str().and_then(parse_id).filter(|id| *id != root);
        let Some((process, parent)) = id.and_then(Descendant::with_id) else { continue };
        let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
        if parent == Some(root) || environment.split(|byte| *byte == 0).any(|entry| entry == mark) {
            found.push(process);
        } else {
            children.entry(parent).or_default().push(process);
        }
    }
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&Some(process.id)).unwrap_or_default());
        next += 1;
    }
    found
}

fn parse_id(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|id| *id > 0)?)
}
