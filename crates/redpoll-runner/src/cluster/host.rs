//! A member's side: one child, and the files that its calls bring along.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use redpoll_sys::IoContext;
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{Data, Value};
use tempfile::NamedTempFile;

use super::{BATCH_BYTES, to_bytes};
use crate::child::{Child, Launch, Parcel, Program, answer};
use crate::{Fault, Outcome, Place, Result};

/// No call of a batch starts after this time. The rest go back, for whichever member is free.
const BATCH_TIME: Duration = Duration::from_millis(100);

/// Answers one job's messages on one member.
pub struct Host {
    child: Option<Child>,
    launch: Launch,
    /// The shared value that came last.
    shared: Option<Parcel>,
    /// The time that each call gets.
    deadline: Option<Duration>,
}

impl Host {
    /// A host that will start `program`, and has the folder `scratch` to itself.
    pub fn new(program: Program, scratch: PathBuf) -> Self {
        Self {
            child: None,
            launch: Launch::new(program, scratch, None),
            shared: None,
            deadline: None,
        }
    }

    fn dir(&self) -> PathBuf {
        self.launch.scratch.join("targets")
    }

    /// Starts the child, unless it is there. The answer says whether that worked.
    pub fn prepare(
        &mut self,
        message: &Data,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<u8>> {
        let mut message = decode(message)?;
        self.launch.threads = Some(message.take("threads")?);
        self.launch.hash_seed = message.take("hash_seed")?;
        let seconds = message.take::<Option<f64>>("deadline")?;
        self.deadline = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let place = Place { dir: self.dir(), device: message.take("device")?, ..Place::default() };
        let opening = message.take("opening")?;
        self.child.take_if(|child| child.has_exited());
        let mut crashed_before = false;
        while self.child.is_none() {
            self.child = Some(Child::spawn(&self.launch, Some((&place, &opening)))?);
            let fault = match Child::outcome(&mut self.child, is_wanted)? {
                Some(Outcome::Returned(_)) | None => break,
                Some(Outcome::Raised(fault)) => fault,
                Some(Outcome::Crashed(how)) if crashed_before => Fault::crashed_twice(&how),
                Some(Outcome::Crashed(_)) => {
                    crashed_before = true;
                    continue;
                }
            };
            self.child = None;
            return to_bytes(&answer(Err(fault)));
        }
        to_bytes(&answer(Ok(Value::None)))
    }

    /// Makes a batch's calls, or the first few of them; none if there is no child.
    pub fn perform(
        &mut self,
        message: &Data,
        shared: Option<&[u8]>,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<u8>> {
        let mut message = decode(message)?;
        if let Some(shared) = shared {
            let (scratch, write) = (&self.launch.scratch, |mut file: NamedTempFile| {
                file.write_all(shared).map(|()| Parcel::File(file.into_temp_path()))
            });
            self.shared = Some(
                NamedTempFile::new_in(scratch)
                    .and_then(write)
                    .cannot("write a file in", scratch)?,
            );
        }
        self.child.take_if(|child| child.has_exited());
        let (mut answers, mut size, start) = (Vec::new(), 0, Instant::now());
        for call in message.take::<Vec<Value>>("calls")? {
            let Some(answer) = self.call(call, is_wanted)? else { break };
            size += Encoded::new(&answer)?.size();
            answers.push(answer);
            if size > BATCH_BYTES || start.elapsed() > BATCH_TIME {
                break;
            }
        }
        let has_child = self.child.is_some().into();
        to_bytes(&Value::dict([("answers", Value::List(answers)), ("has_child", has_child)]))
    }

    fn call(
        &mut self,
        mut call: Value,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Value>> {
        let dir = self.dir();
        let (Some(child), Some(shared)) = (&mut self.child, &self.shared) else { return Ok(None) };
        let reads = call.take::<Option<String>>("reads")?.map(|name| dir.join(name));
        if let Some((path, content)) = reads.as_ref().zip(call.take::<Option<Data>>("content")?) {
            fs::create_dir_all(&dir).cannot("make", &dir)?;
            fs::File::create(path)
                .and_then(|mut file| content.write_to(&mut file))
                .cannot("write", path)?;
        }
        let (target, function) = (call.take::<String>("target")?, call.take::<String>("function")?);
        let start = Instant::now();
        child.call(&target, &function, &call.take("argument")?, Some(shared))?;
        let missed = || self.deadline.filter(|deadline| start.elapsed() >= *deadline);
        let outcome = Child::outcome(&mut self.child, &mut || missed().is_none() && is_wanted())?;
        let outcome = outcome.or_else(|| missed().map(Fault::missed).map(Outcome::Raised));

        let micros = Value::Int(start.elapsed().as_micros() as i64);
        let writes = dir.join(call.take::<String>("writes")?);
        let written =
            writes.exists().then(|| fs::read(&writes).cannot("read", &writes)).transpose()?;
        reads.iter().chain([&writes]).for_each(|path| _ = fs::remove_file(path));
        let written = written.map(|bytes| Value::Bytes(bytes.into())).into();
        let reply = outcome.map(|outcome| match outcome {
            Outcome::Returned(value) => Value::dict([("value", value), ("written", written)]),
            Outcome::Raised(fault) => answer(Err(fault)),
            Outcome::Crashed(how) => Value::dict([("crash", how.into())]),
        });
        Ok(reply.map(|reply| Value::dict([("reply", reply), ("micros", micros)])))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.child.take().into_iter().for_each(Child::retire);
    }
}
