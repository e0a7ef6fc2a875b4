//! Hands a run's final model to the store's workers that save it, as one more call.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::notice::{Notices, Notify, QUIET};
use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::sent_model::SentModel;
use redpoll_worker::{END, Outcome};

use crate::{Call, Result, Session};

/// Sends the `result` to each worker that `wants` it. Workers get the time `to_appear`, and those that are
/// there are waited for up to the `deadline` beyond that.
pub(super) fn deliver<S: Session>(
    session: &mut S,
    wants: impl Fn(&S, &String) -> bool,
    (result, model): (&Value, Option<Arc<SentModel>>),
    (to_appear, deadline): (Duration, Option<Duration>),
    notify: &Notify,
) -> Result<()> {
    let (start, shared) = (Instant::now(), Arc::new(result.clone()));
    let (mut told, mut unanswered) = (HashSet::new(), HashSet::new());
    let mut notices = Notices::new(notify.clone());
    loop {
        let there = session.presence()?.map(|presence| presence.names).unwrap_or_default();
        for target in there.iter().filter(|name| wants(session, name)).collect::<Vec<_>>() {
            if told.insert(target.clone()) && unanswered.insert(target.clone()) {
                let (argument, limit) = (Value::None, ReplyLimit { sent: 0, max_reply: 0 });
                let (id, target, shared) = (told.len(), target.clone(), shared.clone());
                let model = model.clone();
                session.submit(Call {
                    id,
                    target,
                    function: END,
                    argument,
                    shared,
                    model,
                    limit,
                })?;
            }
        }
        if let Some(late) = start.elapsed().checked_sub(to_appear) {
            if !there.iter().any(|name| unanswered.contains(name))
                || deadline.is_some_and(|it| late > it)
            {
                break;
            } else if late > 4 * QUIET {
                notices.say("waiting for workers to take the final model".into());
            }
        }
        if let Some(reply) = session.poll(TICK)? {
            unanswered.remove(&reply.call.target);
            if let Outcome::Raised(fault) = reply.outcome {
                let name = text::line(&reply.call.target);
                notify(&format!("worker {name} has not kept the final model: {fault}"));
            }
        }
        interrupt::check()?;
    }
    let mut missing: Vec<_> = unanswered.into_iter().collect();
    missing.sort_unstable();
    if !missing.is_empty() {
        notify(&crate::session::missed_the_end(&missing));
    }
    Ok(())
}
