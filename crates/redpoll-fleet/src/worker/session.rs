//! One lease, as its worker serves it: a request at a time.

use std::path::PathBuf;

use redpoll_sys::text;
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Device, Value};
use redpoll_worker::functions::{Action, Arguments, Invocation, Timing};

use super::scratch::Scratch;
use super::state::FleetWorker;
use super::subject::{failure_in, subject_of};
use crate::body::Body;
use crate::checks::duration;
use crate::link::Link;
use crate::runtime::wait;
use crate::wire::frame::Head;
use crate::wire::{self, Done, Frame, Function};
use crate::{Error, Profile, Result};

const MAX_MODULES: usize = 10_000;

/// An answer, unless the request has been called off.
pub(super) type RequestResult = Result<Option<(Done, Body)>>;

pub(super) fn done(body: Body) -> RequestResult {
    Ok(Some((Done::default(), body)))
}

/// What a worker that only trains says to a request that is not a run's.
pub(super) fn only_trains(worker: &str) -> Error {
    Error::AccessDenied(format!(
        "worker {} only trains: it was started with --train-only, privacy terms or a policy",
        text::line(worker)
    ))
}

pub(super) struct LeaseSession<'a, 'w> {
    pub(super) state: &'a mut FleetWorker<'w>,
    pub(super) link: Link,
    /// The profile that the lease's user has been given.
    pub(super) announced: Profile,
    /// The number of the request that is being answered. `None` if its user is no longer on `link`.
    pub(super) frame_id: Option<u64>,
    /// What the request that is being answered is about, for the audit.
    pub(super) subject: serde_json::Value,
    /// The files of the loaded modules. The first has the number 1; one that failed to load is `None`.
    modules: Vec<Option<PathBuf>>,
    scratch: Scratch,
}

impl<'a, 'w> LeaseSession<'a, 'w> {
    pub(super) fn new(state: &'a mut FleetWorker<'w>, link: Link, announced: Profile) -> Self {
        let scratch = Scratch::new(state.executor.files().folder(), state.worker.max_upload);
        Self {
            state,
            link,
            announced,
            frame_id: None,
            subject: <_>::default(),
            modules: Vec::new(),
            scratch,
        }
    }

    /// Forgets the files and modules of a lease whose link has been replaced by another's.
    pub(super) fn start_anew(&mut self) {
        self.state.executor.unload_modules();
        self.modules.clear();
        self.scratch =
            Scratch::new(self.state.executor.files().folder(), self.state.worker.max_upload);
    }

    /// Serves until the lease ends. Only Ctrl-C makes it fail, or an audit that can't be written.
    pub(super) fn serve(mut self) -> Result<()> {
        // A run's session may linger for long. Its requests stand alone, so ending it loses nothing.
        let mut serves_a_run = false;
        loop {
            let next = async |_: &mut _| Ok(self.link.inbox.receive().await);
            let frame = match serves_a_run {
                true => self.state.until_changed(&self.announced, next)?,
                false => {
                    Some(wait(&self.state.runtime, async { Ok(self.link.inbox.receive().await) })?)
                }
            };
            let Some(Ok(mut frame)) = frame else { return Ok(()) };
            // A frame without a head is the rest of a request that was refused.
            let Some(head) = frame.head.take() else { continue };
            (self.subject, serves_a_run) = (subject_of(&head), matches!(head, Head::Hook(_)));
            self.frame_id = Some(frame.id);
            let failure = match self.answer(head, &frame) {
                Ok(Some((done, body))) => self.send(Head::Done(done), body)?.err(),
                other => other.err(),
            };
            match failure {
                Some(error) if error.is_interrupted() => return Err(error),
                Some(error) => self.send(Head::Failure(error.into()), Body::default())??,
                None => {}
            }
        }
    }

    /// The inner error is that of a body which can't be read.
    fn send(&mut self, head: Head, body: Body) -> Result<Result<()>> {
        self.state.audit.answer(self.subject.clone(), &body.0, failure_in(&head))?;
        Ok(self.transmit(head, body))
    }

    /// Sends an answer, or the rest of one, that has already been recorded in the audit.
    pub(super) fn transmit(&mut self, head: Head, body: Body) -> Result<()> {
        let Some(id) = self.frame_id else { return Ok(()) };
        wait(&self.state.runtime, self.link.send(id, head, body, |_| true))
    }

    /// Fails if a body of `size` bytes, which is `what`, is past the worker's limit.
    pub(super) fn check_size(&self, what: &str, size: u64) -> Result<()> {
        match (size, self.state.worker.max_upload) {
            (size, limit) if size > limit => Err(Error::Invalid(format!(
                "{what} {size} bytes, and the worker's --max-upload is {limit}"
            ))),
            _ => Ok(()),
        }
    }

    fn answer(&mut self, head: Head, first: &Frame) -> RequestResult {
        match head {
            Head::Cancel(_) => Ok(None),
            Head::Hook(hook) => self.hook(hook, first).map_err(|error| self.without_paths(error)),
            _ if self.state.worker.only_trains() => Err(only_trains(&self.state.worker.name)),
            Head::Upload(name) => self.upload(&name, first),
            Head::Download(name) => done(Body(vec![self.scratch.read(&name)?])),
            Head::Listdir(name) => done(Body::of(&Value::List(
                self.scratch.list(&name)?.into_iter().map(Value::Str).collect(),
            ))?),
            Head::Remove(name) => self.scratch.remove(&name).and_then(|()| done(Body::default())),
            Head::LoadModule(name) => self.load_module(&name),
            Head::Find(function) => Ok(self
                .find(&function)?
                .map(|module| (Done { module, ..Done::default() }, Body::default()))),
            Head::Call(call) => self.call(call, first),
            _ => Err(Error::Invalid("the worker does not know that request".into())),
        }
    }

    fn upload(&mut self, name: &str, first: &Frame) -> RequestResult {
        let mut upload = self.scratch.begin_upload(name, first.size)?;
        if !wait(&self.state.runtime, self.link.inbox.body(first, |piece| upload.write(piece)))? {
            return Ok(None);
        }
        self.scratch.end_upload(upload).and_then(|()| done(Body::default()))
    }

    fn load_module(&mut self, name: &str) -> RequestResult {
        if !self.state.worker.allow_code {
            let worker = text::line(&self.state.worker.name);
            return Err(Error::AccessDenied(format!(
                "worker {worker} loads no code: it was started without --allow-code"
            )));
        }
        if self.modules.len() >= MAX_MODULES {
            return Err(Error::Invalid(format!("a lease loads at most {MAX_MODULES} modules")));
        }
        let number = self.modules.len() + 1;
        let file = self.scratch.set_aside(name, number)?;
        self.modules.push(None);
        // Searching the module for a function loads it.
        let search = Invocation {
            name: name.into(),
            action: Action::Find,
            module: Some(file.clone()),
            ..Invocation::default()
        };
        let loaded = self.invoke(search)?;
        self.modules[number - 1] = loaded.is_some().then_some(file);
        Ok(loaded.map(|_| (Done { module: number as u32, ..Done::default() }, Body::default())))
    }

    fn module(&self, number: u32) -> Option<PathBuf> {
        self.modules.get((number as usize).checked_sub(1)?)?.clone()
    }

    /// The number of the module that has `function`, or 0 for the app.
    fn find(&mut self, function: &Function) -> Result<Option<u32>> {
        let Function { name, module } = function;
        if *module == 0 && self.state.executor.functions().contains(name) {
            return Ok(Some(0));
        }
        let numbers = if *module == 0 { 1..=self.modules.len() as u32 } else { *module..=*module };
        for number in numbers.rev() {
            let Some(file) = self.module(number) else { continue };
            let search = Invocation {
                name: name.clone(),
                action: Action::Find,
                module: Some(file),
                ..Invocation::default()
            };
            match self.invoke(search)? {
                Some(Value::Bool(true)) => return Ok(Some(number)),
                Some(_) => {}
                None => return Ok(None),
            }
        }
        let (name, worker) = (text::line(name), text::line(&self.state.worker.name));
        Err(Error::Invalid(match (module, self.state.executor.functions().as_slice()) {
            (0, []) => format!("worker {worker} has no function {name}, and its app has none"),
            (0, own) => format!(
                "worker {worker} has no function {name}; it has {}",
                text::first_of(own, 20)
            ),
            _ => format!("the module has no function {name}"),
        }))
    }

    fn call(&mut self, call: wire::Call, first: &Frame) -> RequestResult {
        let mut function = call.function.unwrap_or_default();
        if self.module(function.module).is_none() {
            let Some(module) = self.find(&function)? else { return Ok(None) };
            function.module = module;
        }
        let device = call.device.map(|name| name.parse::<Device>()).transpose()?;
        let owner = || format!("worker {}", text::line(&self.state.worker.name));
        device
            .map(|device| device.check_among(&self.state.profile.devices, &owner()))
            .transpose()?;
        let action = call.timing.map(timing).transpose()?.map_or(Action::Call, Action::Time);
        self.check_size("the arguments take", first.size)?;
        let FleetWorker { runtime, executor, .. } = &self.state;
        let Some(arguments) =
            wait(runtime, self.link.inbox.data(first, executor.files().folder()))?
        else {
            return Ok(None);
        };
        let result = self.invoke(Invocation {
            name: function.name,
            action,
            arguments: Arguments::from_value(decode(&arguments)?)?,
            timeout: duration(call.timeout)?,
            device: device.map(Device::in_torch).unwrap_or_default(),
            module: self.module(function.module),
            folder: None,
        })?;
        result.map_or(Ok(None), |result| done(Body::of(&result)?))
    }

    /// Runs `invocation`. Any message from the user cancels it, and so does the end of the lease.
    fn invoke(&mut self, mut invocation: Invocation) -> Result<Option<Value>> {
        invocation.folder = Some(self.scratch.folder()?);
        let name = invocation.name.clone();
        let outcome = self.state.executor.invoke(invocation, &mut || self.link.inbox.is_quiet())?;
        Ok(outcome.map(|outcome| outcome.into_result(&name)).transpose()?)
    }
}

fn timing(given: wire::Timing) -> Result<Timing> {
    let mut timing = Timing::default();
    (timing.number, timing.repeat) = (given.number, given.repeat);
    timing.min_repeat = duration(Some(given.min_repeat))?.unwrap_or_default();
    timing.cooldown_interval = duration(Some(given.cooldown_interval))?.unwrap_or_default();
    timing.check()?;
    Ok(timing)
}

impl Drop for LeaseSession<'_, '_> {
    fn drop(&mut self) {
        // The modules' process ends before the scratch folder is removed, so that nothing writes there any
        // more.
        self.state.executor.unload_modules();
    }
}
