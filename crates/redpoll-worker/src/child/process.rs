//! One child process, from its start to its end, as its parent sees it.

use std::collections::VecDeque;
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::{Duration, Instant};

use redpoll_sys::IoContext;
use redpoll_tensor::file_pool::{FilePool, PooledFile};
use redpoll_tensor::{Data, record};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

use super::channel::{self, Channel};
use super::launch::{Launch, Program};
use super::messages::{ChildInput, ToChild};
use super::tree::{self, Descendant};
use crate::{Error, Fault, Outcome, Result};

/// The file in a child's folder where it may write its stack as it dies.
const CRASH_LOG: &str = "stack";

/// Less than a socket holds, so that sending to an idle child does not wait.
const MAX_SENT_INLINE: usize = if cfg!(target_os = "linux") { 64 << 10 } else { 4 << 10 };

/// A child and every process that it starts, all of which end when this is dropped.
pub(super) struct Child {
    process: std::process::Child,
    channel: Channel,
    files: FilePool,
    /// For each message that has no answer yet: the file for its answer, and its own if it has one.
    unanswered: VecDeque<(PooledFile, Option<PooledFile>)>,
    folder: TempDir,
    /// The processes that the child had started when it was dismissed. After its exit, not all can be traced to
    /// it.
    descendants: Vec<Descendant>,
    killed: bool,
}

impl Child {
    /// Starts `program`, whose first answer is its service's description.
    pub(super) fn spawn(
        program: &Program,
        launch: &Launch,
        environment: Vec<(&str, String)>,
    ) -> Result<Self> {
        let [executable, arguments @ ..] = program.command.as_slice() else {
            return Err(Error::Invalid("the app has no program to start".into()));
        };
        let scratch = launch.files.folder();
        let folder = TempDir::with_prefix_in("child-", scratch)
            .cannot("write a temporary file in", scratch)?;
        let crash_log = folder.path().join(CRASH_LOG);
        std::fs::write(&crash_log, "").cannot("write", &crash_log)?;
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_write_timeout(Some(Duration::from_secs(10)))?;
            let mut command = Command::new(executable);
            command.args(arguments).stdin(OwnedFd::from(theirs));
            // A group of its own: Ctrl-C reaches the parent alone, and one signal ends the whole tree.
            command.process_group(0);
            command.envs(environment);
            launch.set_environment(&mut command, folder.path());
            Ok((command.spawn()?, ours))
        };
        let (process, socket) = start().cannot("start", executable.as_ref())?;
        let mut child = Self {
            process,
            channel: Channel::new(socket),
            files: launch.files.clone(),
            unanswered: VecDeque::new(),
            folder,
            descendants: Vec::new(),
            killed: false,
        };
        let load = Some(ChildInput { payload: program.payload.clone(), crash_log });
        child.send(ToChild { load, ..ToChild::default() }, false).map(|()| child)
    }

    /// Sends `message`. If it `recurs`, as a hook's call does, its answer's file is used again.
    pub(super) fn send(&mut self, mut message: ToChild, recurs: bool) -> Result<()> {
        let answer_file = if recurs { self.files.take() } else { self.files.single_use() };
        message.answer_file = answer_file.path().into();
        let mut own_file = None;
        let frame = channel::frame(&record::to_value(&message), MAX_SENT_INLINE, || {
            Option::insert(&mut own_file, self.files.single_use()).path()
        })?;
        self.unanswered.push_back((answer_file, own_file));
        if self.channel.socket.write_all(&frame).is_err() {
            // The next poll reports its end.
            self.kill();
        }
        Ok(())
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.channel.socket.as_fd()
    }

    /// The child's next answer or its end, unless it is silent for `wait`.
    pub(super) fn poll(&mut self, wait: Duration) -> Option<Outcome> {
        let wait = Timespec::try_from(wait).ok();
        loop {
            // Two answers may have come in one read.
            if let Some(answer) = self.take_answer() {
                return Some(answer);
            }
            let socket = PollFd::new(&self.channel.socket, PollFlags::IN);
            if poll(&mut [socket], wait.as_ref()) != Ok(1) {
                return self.has_exited().then(|| self.end());
            }
            if !self.channel.read() {
                return Some(self.end());
            }
        }
    }

    fn take_answer(&mut self) -> Option<Outcome> {
        let (waiting, unanswered) = (self.unanswered.len(), &mut self.unanswered);
        // The path that the child sends is ignored: only the file that it was given is read.
        let answer = self.channel.take(|_, len| {
            Data::in_pooled_file(unanswered.pop_front().ok_or_else(channel::garbled)?.0, len)
        });
        let answer = match answer.transpose()? {
            Ok(_) if waiting == 0 => Err(channel::garbled()),
            other => other,
        };
        if self.unanswered.len() == waiting && answer.is_ok() {
            self.unanswered.pop_front();
        }
        let outcome = answer.map_or_else(
            // Only the first line may leave a device.
            |error| Outcome::Crashed(format!("its answer can't be read\n{error}")),
            Outcome::from_value,
        );
        match &outcome {
            Outcome::Crashed(_) => self.kill(),
            Outcome::Raised(fault) if fault.is_out_of_memory() => self.kill(),
            _ => {}
        }
        Some(outcome)
    }

    /// Whether it has been ended from this side, as after it has run out of memory.
    pub(super) fn is_killed(&self) -> bool {
        self.killed
    }

    /// Whether the process is gone. Its socket may not say so, since its own children share that.
    pub(super) fn has_exited(&self) -> bool {
        // It stays a zombie until its group has been ended, so its id can't be another's by then.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.killed
            || !matches!(waitid(WaitId::Pid(Pid::from_child(&self.process)), options), Ok(None))
    }

    /// Ends what is left of the child, and says how it went.
    pub(super) fn end(&mut self) -> Outcome {
        // A process closes its socket a moment before it has a status.
        self.wait_for_exit(Instant::now() + Duration::from_secs(1));
        self.kill();
        let mut how = match self.process.wait() {
            Ok(status) if status.signal() == Some(Signal::KILL.as_raw()) => {
                format!("{status}, as when memory runs out")
            }
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let stack = std::fs::read(self.folder.path().join(CRASH_LOG)).unwrap_or_default();
        how += "\n";
        how += &String::from_utf8_lossy(&stack);
        Outcome::Crashed(Fault::new("", &how).detail)
    }

    /// Tells an idle child that no more calls will come, so that it can exit in good order.
    pub(super) fn dismiss(&mut self) {
        self.find_descendants();
        let _ = self.channel.socket.shutdown(Shutdown::Write);
    }

    pub(super) fn wait_for_exit(&self, until: Instant) {
        while !self.has_exited() && Instant::now() < until {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn find_descendants(&mut self) {
        if !self.killed {
            let id = Pid::from_child(&self.process);
            self.descendants.extend(tree::descendants(id, self.folder.path()));
        }
    }

    /// Ends the child and all that it has started, even if the child itself has exited.
    pub(super) fn kill(&mut self) {
        if self.killed {
            return;
        }
        let group = Pid::from_child(&self.process);
        // The child must not start more processes while its descendants are being listed.
        let _ = kill_process_group(group, Signal::STOP);
        self.find_descendants();
        self.descendants.drain(..).for_each(Descendant::kill);
        self.killed = true;
        let _ = kill_process_group(group, Signal::KILL);
        // The child may have left its process group.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
