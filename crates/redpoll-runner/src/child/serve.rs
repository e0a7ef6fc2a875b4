//! The child's side.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_sys::{IoContext, Result};
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Data, Value};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_current_process_group};

use super::channel::{Channel, MAX_INLINE};
use super::tree::{self, Descendant};
use super::{PARENT, answer, description, read_preparation, take_path};
use crate::{Fault, Request, Service};

/// Holds the folder of the channel's files in a child.
pub(super) const SCRATCH: &str = "REDPOLL_SCRATCH";

static HAS_SERVICE: AtomicBool = AtomicBool::new(false);

/// What a child makes its service from.
pub struct Start {
    /// The [`Program`](super::Program)'s payload.
    pub payload: Value,
    /// A file whose text the parent reports if this process crashes.
    pub last_words: PathBuf,
}

/// Whether a runner started this process, and it is still loading the code that it is to serve.
/// If that code started workers of its own, they would do the same, without end.
pub fn is_unprepared_child() -> bool {
    !HAS_SERVICE.load(Ordering::Relaxed)
        && std::env::var(PARENT).is_ok_and(|parent| parent == parent_id().to_string())
}

/// Answers the parent's calls with the service that `make` gives, until the parent has no more.
pub fn serve(make: impl FnOnce(Start) -> Result<Box<dyn Service>, Fault>) -> Result<()> {
    let scratch = PathBuf::from(std::env::var_os(SCRATCH).unwrap_or_default());
    let socket = take_socket(scratch.clone()).cannot("open", "the parent's socket".as_ref())?;
    let mut parent = Parent { channel: Channel::new(socket, scratch), child: std::process::id() };
    let Some(mut hello) = parent.receive()? else { return Ok(()) };

    let start =
        Start { payload: hello.take("payload")?, last_words: take_path(&mut hello, "last_words")? };
    let mut service = match make(start) {
        Ok(service) => service,
        Err(fault) => return parent.reply(Err(fault)),
    };
    HAS_SERVICE.store(true, Ordering::Relaxed);
    let prepare = |service: &mut dyn Service, preparation| {
        let (place, opening) = read_preparation(preparation)?;
        service.prepare(place, opening).map(|()| Value::None)
    };
    parent.reply(match hello.take("preparation")? {
        Some(preparation) => prepare(service.as_mut(), preparation),
        None => Ok(description(service.as_ref())),
    })?;

    let mut mapped = (PathBuf::new(), Value::None);
    while let Some(mut call) = parent.receive()? {
        if let Some(preparation) = call.take("preparation")? {
            parent.reply(prepare(service.as_mut(), preparation))?;
            continue;
        }
        let short = call
            .take::<Option<Data>>("short")?
            .map(|data| decode(&data.to_vec()?.into()))
            .transpose()?;
        let path = take_path(&mut call, "file").unwrap_or_default();
        if path != mapped.0 {
            mapped.1 = if path.as_os_str().is_empty() { Value::None } else { map(&path)? };
            mapped.0 = path;
        }
        let shared = short.as_ref().unwrap_or(&mapped.1);
        let (target, function) = (call.take::<String>("target")?, call.take::<String>("function")?);
        let argument = call.take("argument")?;
        let request = Request { target: &target, function: &function, argument, shared };
        parent.reply(service.call(request))?;
    }
    Ok(())
}

struct Parent {
    channel: Channel,
    child: u32,
}

impl Parent {
    fn receive(&mut self) -> Result<Option<Value>> {
        loop {
            match self.channel.take()? {
                None if self.channel.read() => {}
                message => return Ok(message),
            }
        }
    }

    fn reply(&mut self, result: Result<Value, Fault>) -> Result<()> {
        if std::process::id() != self.child {
            // The user's code forked, and the copy came back here too.
            std::process::exit(0);
        }
        let frame = |result| self.channel.frame(&answer(result), MAX_INLINE);
        let frame = frame(result).or_else(|error| frame(Err(error.into())))?;
        // If the parent is gone, the next read says so.
        let _ = self.channel.socket.write_all(&frame);
        Ok(())
    }
}

/// Takes the socket off standard input, where the user's code might read it, and has a thread end
/// this process and its own children when the parent is gone, whatever they are doing then.
fn take_socket(folder: PathBuf) -> io::Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let parent = std::env::var(PARENT).ok().and_then(|id| id.parse().ok());
    let parent: u32 = parent.ok_or_else(|| io::Error::other("no runner started this process"))?;
    let watched = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        // A fork of the parent may hold its end of the socket open, so the id is watched as well.
        let mut hang_up = [PollFd::new(&watched, PollFlags::empty())];
        let tick = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        while parent_id() == parent && poll(&mut hang_up, Some(&tick)) != Ok(1) {}
        tree::descendants(getpid(), &folder).into_iter().for_each(Descendant::kill);
        let _ = kill_current_process_group(Signal::KILL);
    })?;
    Ok(socket)
}

/// The value in the file at `path`, whose pages all children share.
fn map(path: &Path) -> Result<Value> {
    let file = File::open(path).cannot("open", path)?;
    // SAFETY: the parent wrote the file in a folder of its own, and never changes it.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.cannot("map", path)?;
    decode(&Data::from_owner(mapping))
}
