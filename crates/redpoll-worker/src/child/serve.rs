//! The child's side: it answers its parent's messages, one at a time.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_sys::{IoContext, Result, memory};
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Data, Value, record};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_current_process_group};

use super::channel::{self, Channel, MAX_INLINE};
use super::launch::{FOLDER, PARENT};
use super::messages::{ChildCall, ChildInput, Preparation, SharedBytes, ToChild};
use super::tree::{self, Descendant};
use crate::{Error, Fault, Outcome, Request, Service};

static HAS_SERVICE: AtomicBool = AtomicBool::new(false);

/// Whether a runner started this process, and it is still loading the code that it is to serve.
pub(crate) fn is_unprepared_child() -> bool {
    !HAS_SERVICE.load(Ordering::Relaxed)
        && std::env::var(PARENT).is_ok_and(|parent| parent == parent_id().to_string())
}

/// Fails in a child that is still loading its code. If that code started workers, each of them would do the
/// same, without end.
pub fn refuse_while_loading() -> crate::Result<()> {
    if is_unprepared_child() {
        return Err(Error::Invalid(
            "loading the app starts a run, so each worker would start one too. In Python, put \
             the run under `if __name__ == \"__main__\":`; in Rust, call `App::serve_if_worker` first"
                .into(),
        ));
    }
    Ok(())
}

/// Answers the parent's calls with the service that `make` gives, until the parent has no more.
pub fn serve(make: impl FnOnce(ChildInput) -> Result<Box<dyn Service>, Fault>) -> Result<()> {
    let folder = PathBuf::from(std::env::var_os(FOLDER).unwrap_or_default());
    let socket = take_socket(folder).cannot("open", "the parent's socket".as_ref())?;
    let mut parent = Parent { channel: Channel::new(socket), child: std::process::id() };
    let Some(ToChild { load: Some(input), answer_file, .. }) = parent.receive()? else {
        return Ok(());
    };
    let mut service = match make(input) {
        Ok(service) => service,
        Err(fault) => return parent.answer(Err(fault), &answer_file),
    };
    HAS_SERVICE.store(true, Ordering::Relaxed);
    parent.answer(Ok(record::to_value(&service.describe())), &answer_file)?;

    let mut shared = Value::None;
    while let Some(message) = parent.receive()? {
        let result = match (message.prepare, message.call) {
            (Some(Preparation { mut options, opening }), _) => {
                // The message's file is removed once it has been answered.
                options.overrides = Value::copied_dict(options.overrides)?;
                service.prepare(options, opening.copied()?).map(|()| Value::None)
            }
            (_, Some(ChildCall { target, function, argument, shared: new })) => {
                if let Some(new) = new {
                    shared = open_shared(new)?;
                }
                let (target, function, shared) = (&*target, &*function, &shared);
                service.call(Request { target, function, argument, shared })
            }
            _ => return Err(channel::garbled()),
        };
        parent.answer(result, &message.answer_file)?;
    }
    Ok(())
}

/// The value that calls share. The tensors of a long one stay in the parent's file, and each call
/// reads them straight into the arrays that its hook gets.
fn open_shared(SharedBytes { inline, file, offset, len }: SharedBytes) -> Result<Value> {
    if len == 0 {
        return Ok(Value::None);
    }
    memory::keep_buffers(len.next_multiple_of(MAX_INLINE));
    let data = inline.map_or_else(|| open_range(&file, offset, len), Ok)?;
    decode(&if len <= MAX_INLINE { data.to_vec()?.into() } else { data })
}

fn open_range(path: &Path, offset: usize, len: usize) -> Result<Data> {
    Data::open(path)?.slice(offset, len).ok_or_else(channel::garbled)
}

struct Parent {
    channel: Channel,
    child: u32,
}

impl Parent {
    fn receive(&mut self) -> Result<Option<ToChild>> {
        loop {
            match self.channel.take(|path, len| open_range(path, 0, len))? {
                None if self.channel.read() => {}
                message => return message.map(record::from_value).transpose(),
            }
        }
    }

    fn answer(&mut self, result: Result<Value, Fault>, file: &Path) -> Result<()> {
        if std::process::id() != self.child {
            // The user's code forked, and the copy came back here too.
            std::process::exit(0);
        }
        let frame =
            |result| channel::frame(&Outcome::from(result).into_value(), MAX_INLINE, || file);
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
