//! One request of a run to one worker, made again until it is answered.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use redpoll_runner::functions::CallError;
use redpoll_runner::{Fault, Outcome};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_tensor::codec::{decode, head_len};
use redpoll_tensor::{Data, Value};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::lookout::View;
use crate::link::Body;
use crate::runtime::{Backoff, Task};
use crate::session::Exchange;
use crate::wire::frame::Head;
use crate::wire::hook::Step;
use crate::wire::lease_request::Wanted;
use crate::wire::{Hook, LeaseRequest, SILENCE};
use crate::{Error, Result};

/// What a reply may take beyond the model, for its metrics.
const ALLOWANCE: usize = 1 << 20;

/// What all of a run's errands have in common.
pub(super) struct Office {
    pub(super) runtime: Handle,
    /// The fields that name the run.
    pub(super) hook: Hook,
    pub(super) began: Instant,
    pub(super) opening: Value,
    pub(super) scratch: PathBuf,
    pub(super) user: String,
    pub(super) roster: Mutex<Roster>,
    pub(super) view: watch::Receiver<View>,
    pub(super) look_now: Notify,
    pub(super) events: mpsc::Sender<Event>,
}

pub(super) enum Roster {
    Unknown,
    Open,
    Of(HashSet<String>),
}

/// What tasks tell the run's thread.
pub(super) enum Event {
    /// To the errand with this number.
    Answered(u64, Answer, Instant),
    /// A worker's name, and why.
    TurnedAway(String, String),
    Notice(String),
    Fatal(Error),
}

pub(super) enum Answer {
    /// An encoded value, whose structure may take so many bytes.
    Body(Data, usize),
    Failed(Outcome),
}

impl Office {
    pub(super) fn report(&self, event: Event) {
        let _ = self.events.send(event);
    }

    pub(super) fn has_open_roster(&self) -> bool {
        matches!(*lock(&self.roster), Roster::Open)
    }

    pub(super) fn expects(&self, name: &str) -> bool {
        match &*lock(&self.roster) {
            Roster::Unknown => false,
            Roster::Open => true,
            Roster::Of(names) => names.contains(name),
        }
    }
}

pub(super) struct Errand {
    office: Arc<Office>,
    target: String,
    step: Step,
    pub(super) function: &'static str,
    pub(super) argument: Value,
    /// The encoded value that many errands carry.
    pub(super) shared: Body,
    /// Since when it has had its worker, if it has.
    engaged: Arc<Mutex<Option<Instant>>>,
}

/// An errand that is called off when this is dropped.
pub(super) struct Sent {
    pub(super) target: String,
    engaged: Arc<Mutex<Option<Instant>>>,
    _task: Task,
}

impl Sent {
    pub(super) fn engaged(&self) -> Option<Instant> {
        *lock(&self.engaged)
    }
}

impl Errand {
    pub(super) fn new(office: &Arc<Office>, target: &str, step: Step) -> Self {
        Self {
            office: office.clone(),
            target: target.into(),
            step,
            function: "",
            argument: Value::None,
            shared: Body::default(),
            engaged: Arc::default(),
        }
    }

    /// Makes one try at a request whose answer nobody waits for.
    pub(super) fn once(office: &Arc<Office>, target: &str, step: Step) -> Task {
        let errand = Self::new(office, target, step);
        Task::spawn(&office.runtime, async move { drop(errand.attempt().await) })
    }

    /// Its answer is reported under `number`.
    pub(super) fn send(self, number: u64) -> Sent {
        let (target, engaged) = (self.target.clone(), self.engaged.clone());
        let runtime = self.office.runtime.clone();
        let work = async move {
            let event = match self.persist().await {
                Ok(answer) => Event::Answered(number, answer, Instant::now()),
                Err(error) => Event::Fatal(error),
            };
            self.office.report(event);
        };
        Sent { target, engaged, _task: Task::spawn(&runtime, work) }
    }

    /// It fails only for trouble on this machine: nothing that a worker sends may stop the run.
    async fn persist(&self) -> Result<Answer> {
        let mut backoff = Backoff::default();
        loop {
            let failure = match self.attempt().await {
                Ok(answer) => return Ok(answer),
                Err(error @ Error::Data(_)) => return Err(error),
                Err(
                    Error::Lost(_) | Error::Unreachable(_) | Error::Timeout(_) | Error::Runner(_),
                ) => {
                    *lock(&self.engaged) = None;
                    tokio::time::sleep(backoff.next()).await;
                    continue;
                }
                Err(Error::Call(CallError::Crashed(how))) => Outcome::Crashed(how),
                Err(Error::Call(CallError::Raised { type_name, detail, .. })) => {
                    Outcome::Raised(Fault::new(type_name, &detail))
                }
                Err(error) => Outcome::Raised(Fault::new("Error", &error.to_string())),
            };
            return Ok(Answer::Failed(failure));
        }
    }

    async fn attempt(&self) -> Result<Answer> {
        let mut exchange = self.lease().await?;
        *lock(&self.engaged) = Some(Instant::now());
        let Office { hook, began, opening, scratch, .. } = &*self.office;
        // A worker that is not in the run learns nothing of it.
        let opening = self.office.expects(&self.target).then(|| opening.clone());
        let own = Value::dict([("opening", opening.into()), ("argument", self.argument.clone())]);
        let mut body = Body::of(&own)?;
        let hook = Hook {
            age: began.elapsed().as_secs_f64(),
            step: self.step.into(),
            function: self.function.into(),
            preamble: body.size() as u64,
            ..hook.clone()
        };
        body.0.extend(self.shared.0.iter().cloned());
        let asked = exchange.ask(Head::Hook(hook), body).await;
        if let Err(Error::Runner(redpoll_runner::Error::TurnedAway(why))) = &asked {
            self.office.report(Event::TurnedAway(self.target.clone(), text::line(why)));
        }
        let (first, most) = (asked?.1, self.shared.size() + ALLOWANCE);
        if first.size > most as u64 {
            return Err(Error::Invalid(format!(
                "its reply is refused: it takes {} bytes, and the model with all metrics may take {most}",
                first.size
            )));
        }
        let structure = self.shared.0.first().map_or(0, Data::len) + ALLOWANCE;
        let reply = exchange.reply(&first, scratch).await?;
        if self.step == Step::Call {
            tokio::spawn(tokio::time::timeout(SILENCE, exchange.linger()));
        }
        Ok(Answer::Body(reply, structure))
    }

    async fn lease(&self) -> Result<Exchange> {
        let mut view = self.office.view.clone();
        let access = view.wait_for(|view| view.access.is_some()).await;
        let Some((access, _)) = access.ok().and_then(|view| view.access.clone()) else {
            return std::future::pending().await;
        };
        let request = LeaseRequest {
            wanted: Some(Wanted::Name(self.target.clone())),
            priority: crate::LeaseRequest::default().priority,
            user: self.office.user.clone(),
            resumes: true,
            ..LeaseRequest::default()
        };
        Exchange::open(&access, request).await.inspect_err(|_| self.office.look_now.notify_one())
    }
}

impl Answer {
    /// Small items take far more memory than bytes, so the structure has a limit of its own.
    pub(super) fn into_outcome(self) -> Result<Outcome> {
        let (data, structure) = match self {
            Self::Body(data, structure) => (data, structure),
            Self::Failed(outcome) => return Ok(outcome),
        };
        let read = || match head_len(data.view(0..data.len().min(64), &mut Vec::new())?)? {
            len if len > structure => Err(redpoll_sys::Error::Invalid(format!(
                "its metrics take more than {ALLOWANCE} bytes"
            ))),
            _ => decode(&data),
        };
        match read() {
            Err(redpoll_sys::Error::Invalid(why)) => {
                Ok(Outcome::Raised(Fault::new("Error", &format!("its reply is refused: {why}"))))
            }
            value => Ok(Outcome::Returned(value?)),
        }
    }
}
