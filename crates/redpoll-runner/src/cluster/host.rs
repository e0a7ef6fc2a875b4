//! A member's side: one child, and the state that its calls bring along.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::{IoContext, interrupt};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Data, Value};
use redpoll_worker::child::{Code, IsWanted, LOOK, Launch, Program, StagedValue};
use redpoll_worker::{Outcome, ServiceOptions};

use super::messages::{
    BATCH_BYTES, BatchAnswer, BatchAnswers, BatchCall, HostSetup, from_bytes, to_bytes,
    value_to_bytes,
};
use crate::simulation::{ClientProcess, ProcessEvent};
use crate::{Error, Result};

/// No call of a batch starts after this time. The rest go back, for whichever member is free.
const BATCH_TIME: Duration = Duration::from_millis(100);

/// Answers one job's messages on one member.
pub struct Host {
    process: Option<ClientProcess>,
    program: Program,
    /// The shared value that came last.
    shared: Option<Arc<StagedValue>>,
    files: FilePool,
}

impl Host {
    /// A host that will start `program`, and has the folder `scratch` to itself.
    pub fn new(program: Program, scratch: PathBuf) -> Self {
        Self { process: None, program, shared: None, files: FilePool::new(&scratch) }
    }

    /// Where clients' state lies during their calls.
    fn dir(&self) -> PathBuf {
        self.files.folder().join("targets")
    }

    /// Starts the child, unless it is there. The answer says whether that worked.
    pub fn prepare(&mut self, message: &Data, is_wanted: IsWanted<'_>) -> Result<Vec<u8>> {
        let outcome = match self.start(from_bytes(message)?, is_wanted) {
            Err(Error::Start(fault)) => {
                self.process = None;
                Outcome::Raised(fault)
            }
            other => other.map(|()| Outcome::Returned(Value::None))?,
        };
        value_to_bytes(&outcome.into_value())
    }

    fn start(&mut self, setup: HostSetup, is_wanted: IsWanted<'_>) -> Result<()> {
        let HostSetup { threads, device, hash_seed, opening, deadline } = setup;
        let options = ServiceOptions { dir: self.dir(), device, ..<_>::default() };
        let process = match &mut self.process {
            Some(process) => process,
            none => {
                let (code, files) = (Code::Program(self.program.clone()), self.files.clone());
                let launch =
                    Launch { code, files, threads: Some(threads), hash_seed, processes: 1 };
                none.insert(ClientProcess::start(launch, options, opening, deadline)?)
            }
        };
        // An idle child may have died.
        process.poll(Duration::ZERO)?;
        if !process.is_idle() {
            next_event(process, is_wanted)?;
        }
        Ok(())
    }

    /// Makes a batch's calls, or the first few of them; none if the child is not ready.
    pub fn perform(
        &mut self,
        message: &Data,
        shared: Option<Data>,
        is_wanted: IsWanted<'_>,
    ) -> Result<Vec<u8>> {
        if let Some(shared) = shared {
            // Dropping the old value first lets the pool reuse its file.
            self.shared = None;
            self.shared = Some(StagedValue::of_parts(&[shared], &self.files)?.into());
        }
        if let Some(process) = self.process.as_mut().filter(|process| process.is_idle()) {
            process.poll(Duration::ZERO)?;
        }
        let (mut answers, mut size, start) = (Vec::new(), 0, Instant::now());
        for call in from_bytes::<Vec<BatchCall>>(message)? {
            let Some(answer) = self.call(call, is_wanted)? else { break };
            size +=
                Encoded::new(&answer.outcome)?.size() + answer.state.as_ref().map_or(0, Data::len);
            answers.push(answer);
            if size > BATCH_BYTES || start.elapsed() > BATCH_TIME {
                break;
            }
        }
        let is_ready = self.process.as_ref().is_some_and(ClientProcess::is_idle);
        to_bytes(&BatchAnswers { answers, is_ready })
    }

    fn call(&mut self, call: BatchCall, is_wanted: IsWanted<'_>) -> Result<Option<BatchAnswer>> {
        let dir = self.dir();
        let process = self.process.as_mut().filter(|process| process.is_idle());
        let Some((process, shared)) = process.zip(self.shared.clone()) else { return Ok(None) };
        let (reads, writes) = (call.reads.map(|name| dir.join(name)), dir.join(call.writes));
        if let Some((path, content)) = reads.as_ref().zip(call.state) {
            fs::create_dir_all(&dir).cannot("make", &dir)?;
            fs::File::create(path)
                .and_then(|mut file| content.write_to(&mut file))
                .cannot("write", path)?;
        }
        process.call(&call.target, &call.function, call.argument, shared)?;
        let event = next_event(process, is_wanted)?;
        if event.is_none() {
            process.cancel()?;
        }

        let written =
            writes.exists().then(|| fs::read(&writes).cannot("read", &writes)).transpose()?;
        reads.iter().chain([&writes]).for_each(|path| _ = fs::remove_file(path));
        let Some(ProcessEvent::Answered { began, outcome, is_first }) = event else {
            return Ok(None);
        };
        let state = written.filter(|_| matches!(outcome, Outcome::Returned(_))).map(Data::from);
        Ok(Some(BatchAnswer {
            outcome: outcome.into_value(),
            state,
            took: began.elapsed(),
            is_first,
        }))
    }
}

/// `None` if the event is no longer wanted.
fn next_event(
    process: &mut ClientProcess,
    is_wanted: IsWanted<'_>,
) -> Result<Option<ProcessEvent>> {
    loop {
        if let Some(event) = process.poll(LOOK)? {
            return Ok(Some(event));
        }
        if interrupt::check().is_err() || !is_wanted() {
            return Ok(None);
        }
    }
}
