//! Finds what a child has started outside its process group, on systems that have `/proc`.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// Kills the descendants of `root`, and the orphans whose environment has the entry `mark`.
pub(super) fn kill(root: Pid, mark: &[u8]) {
    // It must not start more while they are looked for.
    let _ = rustix::process::kill_process_group(root, Signal::STOP);
    let (mut children, mut doomed) = (HashMap::<_, Vec<_>>::new(), vec![root]);
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(process) = entry.file_name().to_str().and_then(id) else { continue };
        let status = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
        let parent =
            status.rsplit_once(") ").and_then(|(_, fields)| id(fields.split(' ').nth(1)?));
        children.entry(parent).or_default().push(process);
        let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
        if environment.split(|byte| *byte == 0).any(|entry| entry == mark) {
            doomed.push(process);
        }
    }
    while let Some(process) = doomed.pop() {
        doomed.extend(children.remove(&Some(process)).unwrap_or_default());
        let _ = kill_process(process, Signal::KILL);
    }
}

fn id(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|id| *id > 0)?)
}
