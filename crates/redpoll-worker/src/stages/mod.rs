//! What happens to a hook's answer on its way out: a chain of stages, one file each.
//!
//! Every runner applies the same chain. It runs outside the app's process, wherever the app has one,
//! so that a stage does not rest on the app's good behaviour. From here the runner carries the answer
//! to the run's `Server`.
//!
//! First come the limits. A real worker's policy and guard follow, and then `compress`. Under privacy
//! terms `encode` comes last, and its words leave in place of the answer.
//!
//! A failure passes through no stage. On a real worker, the `Executor` has `redact` cut its text instead.

mod compress;
mod encode;
mod max_reply;
mod metrics;
mod redact;
mod size;
mod stage;

use redpoll_tensor::Value;

pub(crate) use compress::compress;
pub use encode::{CallEncoding, EncodingScheme};
pub use max_reply::limit_reply;
pub use metrics::{limit_answer, limit_metrics};
pub(crate) use redact::Redaction;
pub use stage::HookCall;
use stage::Stage;

use crate::client::answer::Answer;
use crate::{Fault, Outcome};

/// The stages that limit an answer, in their order.
pub struct Stages(Vec<Box<dyn Stage>>);

impl Default for Stages {
    fn default() -> Self {
        Self(vec![
            Box::new(size::SizeLimit),
            Box::new(max_reply::MaxReply),
            Box::new(metrics::MetricLimits),
        ])
    }
}

impl Stages {
    /// Passes the `outcome` of a simulated client's `call` through all stages.
    pub fn apply(&mut self, call: &HookCall<'_>, outcome: Outcome) -> Outcome {
        compress(call, self.limit(call.shared, outcome))
    }

    /// Passes the `outcome` of a hook, whose call had the `shared` value, through each limit.
    /// A stage that fails makes the call fail, and nothing of the answer leaves.
    pub(crate) fn limit(&mut self, shared: &Value, outcome: Outcome) -> Outcome {
        let Outcome::Returned(value) = outcome else { return outcome };
        let through_all = || -> Result<Value, Fault> {
            let mut answer = Answer::from_value(value)?;
            self.0.iter_mut().try_for_each(|stage| stage.apply(shared, &mut answer))?;
            Ok(answer.into_value())
        };
        through_all().into()
    }
}
