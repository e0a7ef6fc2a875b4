//! The parent's side of a child.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use redpoll_sys::{IoContext, interrupt};
use redpoll_tensor::Value;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

use super::channel::Channel;
use super::tree::{self, Descendant, MARK};
use super::{PARENT, Parcel, Program, path_value, preparation, read_answer};
use crate::{Error, Fault, Outcome, Place, Result};

/// The time that an idle child gets to exit by itself.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// How often a child's parent asks whether its work is still wanted.
pub(super) const LOOK: Duration = Duration::from_millis(200);

/// The file in a child's folder where it may write its stack as it dies.
const LAST_WORDS: &str = "stack";

/// Less than a socket holds, so that sending to an idle child does not wait.
const MAX_SENT_INLINE: usize = if cfg!(target_os = "linux") { 64 << 10 } else { 4 << 10 };
/// Each limits the threads of some math library.
const THREAD_LIMITS: [&str; 6] = [
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
];

/// All that it takes to start a child, or to start it again.
pub(crate) struct Launch {
    pub(crate) program: Program,
    pub(crate) scratch: PathBuf,
    /// The limit for math libraries, if there is one.
    pub(crate) threads: Option<usize>,
    pub(crate) hash_seed: String,
}

/// What Python hashes strings with. The order of a set must be the same in every worker.
pub(crate) fn hash_seed() -> String {
    // 6640 is not the user's choice: Dask sets it in the process that starts its workers.
    std::env::var("PYTHONHASHSEED").ok().filter(|seed| seed != "6640").unwrap_or("0".into())
}

impl Launch {
    pub(crate) fn new(program: Program, scratch: PathBuf, threads: Option<usize>) -> Self {
        Self { program, scratch, threads, hash_seed: hash_seed() }
    }

    /// Puts `value` in a file that children can map.
    pub(crate) fn stage(&self, value: &Value) -> Result<Parcel> {
        Ok(Parcel::of(value, &self.scratch)?)
    }
}

/// What a child did.
pub(crate) enum Event {
    Answered(Result<Value, Fault>),
    /// It is gone, in the way described.
    Ended(String),
}

impl From<Event> for Outcome {
    fn from(event: Event) -> Self {
        match event {
            Event::Answered(result) => result.into(),
            Event::Ended(how) => Self::Crashed(how),
        }
    }
}

/// A child and every process that it starts, all of which end when this is dropped.
pub(crate) struct Child {
    process: std::process::Child,
    channel: Channel,
    /// For its channel's files, which it may be writing when it is ended.
    folder: TempDir,
    /// What it had started when it was dismissed. After its exit, not all of that can be traced to it.
    descendants: Vec<Descendant>,
    killed: bool,
}

impl Child {
    /// Starts a child, which prepares at once if it is given its place and opening.
    pub(crate) fn spawn(launch: &Launch, prepared: Option<(&Place, &Value)>) -> Result<Self> {
        let [executable, arguments @ ..] = launch.program.command.as_slice() else {
            return Err(Error::Invalid("the app has no program to start".into()));
        };
        let folder = TempDir::with_prefix_in("child-", &launch.scratch)
            .cannot("write a temporary file in", &launch.scratch)?;
        let last_words = folder.path().join(LAST_WORDS);
        std::fs::write(&last_words, "").cannot("write", &last_words)?;
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_write_timeout(Some(Duration::from_secs(10)))?;
            let mut command = Command::new(executable);
            command.args(arguments).stdin(OwnedFd::from(theirs));
            // A group of its own: Ctrl-C reaches the parent alone, and one signal ends the whole tree.
            command.process_group(0);
            command.env(PARENT, std::process::id().to_string());
            command.env(MARK, folder.path());
            command.env(super::serve::SCRATCH, folder.path());
            if let Some(threads) = launch.threads {
                command.envs(THREAD_LIMITS.map(|name| (name, threads.to_string())));
            }
            command.env("PYTHONHASHSEED", &launch.hash_seed);
            Ok((command.spawn()?, ours))
        };
        let (process, socket) = start().cannot("start", executable.as_ref())?;
        let hello = Value::dict([
            ("payload", launch.program.payload.clone()),
            ("preparation", prepared.map(|(place, opening)| preparation(place, opening)).into()),
            ("last_words", path_value(&last_words)),
        ]);
        let channel = Channel::of_parent(socket, folder.path().into());
        let mut child = Self { process, channel, folder, descendants: Vec::new(), killed: false };
        child.send(&hello)?;
        Ok(child)
    }

    pub(crate) fn prepare(&mut self, place: &Place, opening: &Value) -> Result<()> {
        self.send(&Value::dict([("preparation", preparation(place, opening))]))
    }

    pub(crate) fn call(
        &mut self,
        target: &str,
        function: &str,
        argument: &Value,
        shared: Option<&Parcel>,
    ) -> Result<()> {
        let own = [
            ("target", target.into()),
            ("function", function.into()),
            ("argument", argument.clone()),
        ];
        self.send(&Value::dict(own.into_iter().chain(shared.map(Parcel::field))))
    }

    fn send(&mut self, message: &Value) -> Result<()> {
        let frame = self.channel.frame(message, MAX_SENT_INLINE)?;
        if self.channel.socket.write_all(&frame).is_err() {
            // The next look at the child reports its end.
            self.kill();
        }
        Ok(())
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.channel.socket.as_fd()
    }

    /// What the child does next, unless it is silent for `wait`.
    fn next_event(&mut self, wait: Duration) -> Option<Event> {
        // Two answers may have come in one read.
        if let Some(event) = self.take_answer() {
            return Some(event);
        }
        let wait = Timespec::try_from(wait).ok();
        while poll(&mut [PollFd::new(&self.channel.socket, PollFlags::IN)], wait.as_ref()) == Ok(1)
        {
            if let Some(event) = self.on_readable() {
                return Some(event);
            }
        }
        self.has_exited().then(|| self.end())
    }

    /// Waits for the answer of the child in `slot`, which is emptied if the child crashes or its
    /// answer is no longer wanted.
    pub(crate) fn outcome(
        slot: &mut Option<Self>,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Outcome>> {
        let outcome = Self::outcome_for_now(slot, is_wanted)?;
        slot.take_if(|_| outcome.is_none());
        Ok(outcome)
    }

    /// As [`Child::outcome`], but a child whose answer is not wanted goes on.
    pub(super) fn outcome_for_now(
        slot: &mut Option<Self>,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Outcome>> {
        let Some(mut child) = slot.take() else { return Ok(None) };
        loop {
            match child.next_event(LOOK).map(Outcome::from) {
                Some(crash @ Outcome::Crashed(_)) => return Ok(Some(crash)),
                Some(outcome) => {
                    *slot = (!child.killed).then_some(child);
                    return Ok(Some(outcome));
                }
                None => interrupt::check()?,
            }
            if !is_wanted() {
                *slot = Some(child);
                return Ok(None);
            }
        }
    }

    /// Reads from the socket, which must be readable.
    pub(crate) fn on_readable(&mut self) -> Option<Event> {
        if !self.channel.read() {
            return Some(self.end());
        }
        self.take_answer()
    }

    fn take_answer(&mut self) -> Option<Event> {
        match self.channel.take().and_then(|answer| answer.map(read_answer).transpose()) {
            Ok(answer) => {
                if matches!(&answer, Some(Err(fault)) if fault.is_out_of_memory()) {
                    self.kill();
                }
                answer.map(Event::Answered)
            }
            Err(error) => {
                self.kill();
                // Only the first line may leave a device.
                Some(Event::Ended(format!("its answer can't be read\n{error}")))
            }
        }
    }

    /// Whether it has been ended from this side, as after it has run out of memory.
    pub(crate) fn is_killed(&self) -> bool {
        self.killed
    }

    /// Whether the process is gone. Its socket may not say so, since its own children share that.
    pub(crate) fn has_exited(&self) -> bool {
        // It stays a zombie until its group has been ended, so its id can't be another's by then.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.killed
            || !matches!(waitid(WaitId::Pid(Pid::from_child(&self.process)), options), Ok(None))
    }

    /// Ends what is left of the child, and says how it went.
    pub(crate) fn end(&mut self) -> Event {
        // A process closes its socket a moment before it has a status.
        self.wait_for_exit(Duration::from_secs(1));
        self.kill();
        let mut how = match self.process.wait() {
            Ok(status) if status.signal() == Some(Signal::KILL.as_raw()) => {
                format!("{status}, as when memory runs out")
            }
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let stack = std::fs::read(self.folder.path().join(LAST_WORDS)).unwrap_or_default();
        how += "\n";
        how += &String::from_utf8_lossy(&stack);
        Event::Ended(Fault::new("", &how).detail)
    }

    /// Tells an idle child that no more calls will come, so that it can exit in good order.
    pub(crate) fn dismiss(&mut self) {
        self.find_descendants();
        let _ = self.channel.socket.shutdown(Shutdown::Write);
    }

    /// Ends an idle child in good order.
    pub(crate) fn retire(mut self) {
        self.dismiss();
        self.wait_for_exit(GRACE);
    }

    pub(crate) fn wait_for_exit(&self, most: Duration) {
        let start = std::time::Instant::now();
        while !self.has_exited() && start.elapsed() < most {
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
    pub(crate) fn kill(&mut self) {
        if self.killed {
            return;
        }
        let group = Pid::from_child(&self.process);
        // It must not start more while they are looked for.
        let _ = kill_process_group(group, Signal::STOP);
        self.find_descendants();
        self.descendants.drain(..).for_each(Descendant::kill);
        self.killed = true;
        let _ = kill_process_group(group, Signal::KILL);
        // In case it has left its group.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
