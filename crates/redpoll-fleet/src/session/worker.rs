//! A user's session with one worker, through which its functions are called.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use redpoll_sys::{IoContext, atomic, text};
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Data, Device, Value};
use redpoll_worker::functions::{Arguments, Measurement, Timing};
use tokio::runtime::Handle;

use super::exchange::{Exchange, check_size};
use crate::body::Body;
use crate::checks::check_name;
use crate::runtime::wait;
use crate::wire::frame::Head;
use crate::{Error, Profile, Result, wire};

/// The most bytes that a worker may answer with.
const MAX_ANSWER: u64 = 64 << 30;
/// How long the end of a lease waits to be confirmed.
const CLOSING: Duration = Duration::from_secs(2);

/// A function on a worker. It is valid for as long as the session that found it.
#[derive(Clone, Debug)]
pub struct RemoteFunction {
    function: wire::Function,
    /// After this long a call fails, and its process is ended with all that it has started.
    pub timeout: Option<Duration>,
}

impl RemoteFunction {
    /// The app's function of that name, on whichever worker.
    pub(crate) fn new(name: &str, timeout: Option<Duration>) -> Result<Self> {
        check_name("a function's name", name)?;
        Ok(Self { function: wire::Function { name: name.into(), module: 0 }, timeout })
    }
}

/// A file that a worker has loaded.
#[derive(Clone, Copy, Debug)]
pub struct RemoteModule(u32);

/// A leased worker. The lease, and its scratch folder, end when this is dropped.
pub struct WorkerSession {
    /// `None` only while the session is being dropped.
    exchange: Option<Exchange>,
    profile: Profile,
    runtime: Handle,
    process: u32,
}

impl WorkerSession {
    pub(super) fn new(exchange: Exchange, runtime: Handle) -> Self {
        Self {
            profile: exchange.profile.clone(),
            exchange: Some(exchange),
            runtime,
            process: std::process::id(),
        }
    }

    /// What the worker says of itself.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Fails, and says what the worker has, unless it has `device`.
    #[doc(hidden)]
    pub fn check_device(&self, device: Device) -> Result<()> {
        let owner = format!("worker {}", text::line(&self.profile.name));
        Ok(device.check_among(&self.profile.devices, &owner)?)
    }

    fn with<T>(&mut self, work: impl AsyncFnOnce(&mut Exchange) -> Result<T>) -> Result<T> {
        let exchange = self.exchange.as_mut().filter(|_| self.process == std::process::id());
        let exchange =
            exchange.ok_or_else(|| Error::Invalid("a lease can't be used after a fork".into()))?;
        wait(&self.runtime, work(exchange)).inspect_err(|_| exchange.cancel())
    }

    /// Gives the number of the module that the answer names.
    fn ask(&mut self, head: Head, body: Body) -> Result<u32> {
        self.with(async |exchange| Ok(exchange.ask(head, body).await?.0.module))
    }

    fn fetch(&mut self, head: Head, body: Body) -> Result<Data> {
        self.with(async |exchange| {
            let (_, first) = exchange.ask(head, body).await?;
            exchange.data(&first, MAX_ANSWER, &std::env::temp_dir()).await
        })
    }

    /// Copies the file at `path` to `target` in the scratch folder; by default, under its own name.
    pub fn upload(&mut self, path: impl AsRef<Path>, target: Option<&str>) -> Result<()> {
        let (data, name) =
            (Data::open(path.as_ref())?, path.as_ref().file_name().unwrap_or_default());
        self.upload_data(data, target.unwrap_or(&name.to_string_lossy()))
    }

    /// Writes `data` to `target` in the scratch folder.
    pub fn upload_data(&mut self, data: Data, target: &str) -> Result<()> {
        self.ask(Head::Upload(path(target)?), Body(vec![data])).map(drop)
    }

    /// The content of a file in the scratch folder.
    pub fn download(&mut self, name: &str) -> Result<Data> {
        self.fetch(Head::Download(path(name)?), Body::default())
    }

    /// Copies a file in the scratch folder to `to`, which is replaced whole or not at all.
    pub fn download_to(&mut self, name: &str, to: impl AsRef<Path>) -> Result<()> {
        let (head, to) = (Head::Download(path(name)?), to.as_ref());
        let mut received = Ok(());
        let written = atomic::write(to, |file| {
            received = self.with(async |exchange| {
                let (_, first) = exchange.ask(head, Body::default()).await?;
                check_size(&first, MAX_ANSWER)?;
                exchange.body(&first, |piece| Ok(file.write_all(piece).cannot("write", to)?)).await
            });
            received.as_ref().map(drop).map_err(|_| std::io::ErrorKind::Other.into())
        });
        received.and(written.map_err(Error::from))
    }

    /// The names in `folder`, in order. `.` stands for the scratch folder itself.
    pub fn listdir(&mut self, folder: &str) -> Result<Vec<String>> {
        let names = decode(&self.fetch(Head::Listdir(path(folder)?), Body::default())?)?;
        Ok(Value::dict([("names", names)]).take("names")?)
    }

    /// Removes a file in the scratch folder, or a folder with all that it holds.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.ask(Head::Remove(path(name)?), Body::default()).map(drop)
    }

    /// Loads an uploaded Python file or shared library, if the worker allows code.
    pub fn load_module(&mut self, name: &str) -> Result<RemoteModule> {
        self.ask(Head::LoadModule(path(name)?), Body::default()).map(RemoteModule)
    }

    /// The function called `name`: the app's, or else that of the latest module that has one.
    pub fn get_function(&mut self, name: &str) -> Result<RemoteFunction> {
        self.get_function_in(RemoteModule(0), name)
    }

    /// The function called `name` in `module`.
    pub fn get_function_in(&mut self, module: RemoteModule, name: &str) -> Result<RemoteFunction> {
        let mut found = RemoteFunction::new(name, None)?;
        let sought = wire::Function { module: module.0, ..found.function.clone() };
        found.function.module = self.ask(Head::Find(sought), Body::default())?;
        Ok(found)
    }

    /// Calls `function`.
    pub fn call(&mut self, function: &RemoteFunction, arguments: Vec<Value>) -> Result<Value> {
        self.invoke(
            function,
            Arguments { positional: arguments, ..Arguments::default() },
            None,
            None,
        )
    }

    /// Measures calls of `function` on the worker, after one that is not counted.
    pub fn measure(
        &mut self,
        function: &RemoteFunction,
        arguments: Vec<Value>,
        device: Option<Device>,
        timing: &Timing,
    ) -> Result<Measurement> {
        let arguments = Arguments { positional: arguments, ..Arguments::default() };
        Ok(Measurement::from_value(self.invoke(function, arguments, device, Some(timing))?)?)
    }

    /// The result or, with a timing, the list of seconds.
    #[doc(hidden)]
    pub fn invoke(
        &mut self,
        function: &RemoteFunction,
        arguments: Arguments,
        device: Option<Device>,
        timing: Option<&Timing>,
    ) -> Result<Value> {
        let call = wire::Call {
            function: Some(function.function.clone()),
            timeout: function.timeout.map(|timeout| timeout.as_secs_f64()),
            device: device.map(|device| device.to_string()),
            timing: timing.map(|timing| wire::Timing {
                number: timing.number,
                repeat: timing.repeat,
                min_repeat: timing.min_repeat.as_secs_f64(),
                cooldown_interval: timing.cooldown_interval.as_secs_f64(),
            }),
        };
        Ok(decode(&self.fetch(Head::Call(call), Body::of(&arguments.into_value())?)?)?)
    }
}

fn path(given: &str) -> Result<String> {
    check_name("a path", given).map(|()| given.into())
}

impl Drop for WorkerSession {
    fn drop(&mut self) {
        match self.exchange.take() {
            // A fork leaves the lease to its parent.
            Some(exchange) if self.process != std::process::id() => std::mem::forget(exchange),
            Some(exchange) => {
                let _ = wait(&self.runtime, async {
                    Ok(tokio::time::timeout(CLOSING, exchange.close()).await)
                });
            }
            None => {}
        }
    }
}
