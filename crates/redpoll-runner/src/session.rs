//! The interface of a started runner: calls go in, and replies come out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_worker::apps::{Obstacle, short_digest};
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::sent_model::SentModel;
use redpoll_worker::{Origin, Outcome};

use crate::Result;

/// One poll for replies counts against a deadline with at most this time. If it takes longer, the
/// coordinator was suspended or overloaded, and replies may have been waiting for it.
pub const LONGEST_POLL: Duration = Duration::from_secs(1);

/// Carries calls. No method waits for longer than it is told to, except for a call in this process
/// or for a store.
pub trait Session: Send {
    /// Until when the store, the manager or another user last kept calls from reaching `target`.
    fn held_up_until(&self, _target: &str) -> Option<Instant> {
        None
    }

    /// Which workers are there now. `None` if any name will do, as in a simulation.
    fn presence(&mut self) -> Result<Option<Presence>> {
        Ok(None)
    }

    /// Tells the runner who may be called: these, or anyone.
    fn expect(&mut self, _roster: Option<&[String]>) {}

    /// Tells the runner that the roster is still to be filled, so any worker may be offered the app.
    fn expect_newcomers(&mut self) {}

    /// Why the worker called `target` does not serve the run, if it has come and said so.
    fn obstacle(&self, _target: &str) -> Option<Obstacle> {
        None
    }

    /// Whether the worker called `target` is known to have `capability`.
    fn has_capability(&self, _target: &str, _capability: &str) -> bool {
        true
    }

    /// Whether `calls` would start at once, after waiting up to `wait` for that. Open calls go on meanwhile.
    fn ready(&mut self, calls: &[Call], wait: Duration) -> Result<bool>;

    /// Starts `call`, or queues it. A target has one call at a time.
    fn submit(&mut self, call: Call) -> Result<()>;

    /// The next reply, if one comes within `wait`. Each call gets one, unless it is cancelled.
    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>>;

    /// Ends or forgets the calls that are `unwanted`. The others go on.
    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()>;

    /// Whether the last poll found no worker for any open call. Only calls for which `counts` is true are looked at.
    fn are_all_absent(&self, _counts: &dyn Fn(&Call) -> bool) -> bool {
        false
    }

    /// Tells the workers that the run has ended in good order, with `result`, which holds `model`.
    fn finish(&mut self, _result: &Value, _model: Option<Arc<SentModel>>) {}
}

/// A hook's name, its argument, and the client that is to execute it.
#[derive(Clone)]
pub struct Call {
    /// The caller's number for it.
    pub id: usize,
    /// The client's name.
    pub target: String,
    /// What to execute.
    pub function: &'static str,
    /// The part of the input that is this call's own.
    pub argument: Value,
    /// The part that many calls need, such as the model. It travels to each worker once.
    pub shared: Arc<Value>,
    /// The model in `shared`, if there is one. A real worker may have it already.
    pub model: Option<Arc<SentModel>>,
    /// How large its reply may be. A network need not carry a larger one.
    pub limit: ReplyLimit,
}

/// How a call ended.
pub struct Reply {
    /// The call, in case it is to be made again.
    pub call: Call,
    /// What came of it.
    pub outcome: Outcome,
    /// When it left the runner's queue, if the runner knows.
    pub began: Option<Instant>,
    /// When the runner learned its outcome.
    pub at: Instant,
    /// What a real worker says of it.
    pub origin: Origin,
    /// Whether a simulation's process had not executed this function before. Such a call also pays for
    /// imports and compilation.
    pub is_first: bool,
}

/// The workers that are there.
pub struct Presence {
    /// The workers that can serve the run, the first to have joined first.
    pub names: Vec<String>,
    /// Those that can't, with the reasons. Some may have left since.
    pub obstacles: BTreeMap<String, Obstacle>,
    /// Where others can join.
    pub address: String,
}

impl Presence {
    /// The notice for those of `names` whose approval the run lacks, if there are any.
    pub fn waiting_for_approval<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Option<String> {
        let unapproved = names.into_iter().filter_map(|name| match self.obstacles.get(name)? {
            Obstacle::Unapproved(digest) => Some((name, digest)),
            _ => None,
        });
        let (names, digests): (Vec<_>, Vec<_>) = unapproved.unzip();
        let (names, digest) = (text::first_of(&names, 10), short_digest(digests.first()?));
        Some(format!("waiting for {names} to approve app {digest}"))
    }

    /// The notice for calls whose `targets` are absent. A misspelt name stands out in it.
    pub fn waiting_for(mut self, mut targets: Vec<&str>) -> String {
        targets.sort_by_key(|name| text::name_order(name));
        let approval = self.waiting_for_approval(targets.iter().copied());
        targets.retain(|name| !matches!(self.obstacles.get(*name), Some(Obstacle::Unapproved(_))));
        let approval = match approval {
            Some(notice) if targets.is_empty() => return notice,
            other => other.map_or(String::new(), |notice| notice + "; "),
        };
        self.names.sort_unstable();
        let joined = match self.names.is_empty() {
            true => String::new(),
            false => format!(" (joined: {})", text::first_of(&self.names, 10)),
        };
        format!(
            "{approval}waiting for {} to join at {}{joined}",
            text::some_of(&targets),
            self.address
        )
    }
}

/// The notice for workers with these `names`, which were not there when their run ended.
pub fn missed_the_end(names: &[String]) -> String {
    format!(
        "{} did not hear the end this time; a worker that lacks the final model gets it when the run is started again",
        text::some_of(names)
    )
}
