//! Says whether a run still wants the call that its worker is executing, and finds the run again after a cut.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use redpoll_worker::audit::Audit;

use super::join::Leases;
use super::session::only_trains;
use super::subject::{failure_in, subject_of};
use crate::link::Link;
use crate::wire::frame::Head;
use crate::wire::hook::Step;
use crate::wire::{Done, Frame, Hook, SILENCE};
use crate::{Error, Profile, Result};

/// A call is given up if its run has not asked for it for so long.
const ORPHANED: Duration = Duration::from_secs(10 * 60);

/// For this long, other runs are told to try again, so that the call's own run can reconnect and get a lease.
const RESERVED: Duration = SILENCE;

pub(super) struct CallWatch<'a> {
    pub(super) hook: &'a Hook,
    /// The latest lease, which need not be the run's.
    pub(super) link: &'a mut Link,
    /// The number that the answer is to have on `link`. `None` unless the run has asked for it there.
    pub(super) frame_id: &'a mut Option<u64>,
    pub(super) leases: &'a mut Leases,
    pub(super) profile: &'a Profile,
    pub(super) audit: &'a mut Audit,
    pub(super) found: &'a mut WatchFindings,
}

#[derive(Default)]
pub(super) struct WatchFindings {
    /// Whether `link` is of another lease than at first.
    pub(super) has_new_lease: bool,
    /// Whether the request was ever found not to be wanted.
    pub(super) is_called_off: bool,
    /// Why the worker can't go on.
    pub(super) fatal: Option<Error>,
    lost_since: Option<Instant>,
    reserved_since: Option<Instant>,
}

impl CallWatch<'_> {
    /// Whether the run still wants the call. Never blocks.
    pub(super) fn is_wanted(&mut self) -> bool {
        let is_wanted = self.found.fatal.is_none()
            && self.look().unwrap_or_else(|error| {
                self.found.fatal = Some(error);
                false
            });
        self.found.is_called_off |= !is_wanted;
        is_wanted
    }

    fn look(&mut self) -> Result<bool> {
        while !self.link.inbox.is_quiet() {
            let is_served = match self.link.inbox.peek().cloned() {
                _ if !self.hook.outlasts_a_cut() => false,
                Some(Frame { id, head: Some(Head::Hook(hook)), .. }) => self.serve(id, hook)?,
                // It is meant for another request on this lease, which has been answered already.
                Some(Frame { head: Some(Head::Cancel(_)), .. }) if self.frame_id.is_none() => {
                    self.link.inbox.skip();
                    true
                }
                // A request that would be refused anyway must not cost a training.
                Some(Frame { id, head: Some(head), .. })
                    if self.profile.train_only && self.frame_id.is_none() =>
                {
                    let refusal = Head::Failure(only_trains(&self.profile.name).into());
                    self.answer_at_once(id, &head, refusal)?;
                    true
                }
                Some(_) => false,
                None => {
                    *self.frame_id = None;
                    self.found.lost_since.get_or_insert_with(Instant::now);
                    let Some(link) = self.leases.next(self.profile, true).now_or_never() else {
                        break;
                    };
                    (*self.link, self.found.has_new_lease) = (link?, true);
                    true
                }
            };
            if !is_served {
                return Ok(false);
            }
        }
        Ok(self.found.lost_since.is_none_or(|since| since.elapsed() < ORPHANED))
    }

    /// Answers a request that arrives during the running call. Gives false, and leaves the request unread, if
    /// it cancels that call.
    fn serve(&mut self, id: u64, hook: Hook) -> Result<bool> {
        let is_own_coordinator =
            (&hook.run, &hook.coordinator) == (&self.hook.run, &self.hook.coordinator);
        if is_own_coordinator && hook.request == self.hook.request {
            (*self.frame_id, self.found.lost_since, self.found.reserved_since) =
                (Some(id), None, None);
            self.link.inbox.skip();
            return Ok(true);
        }
        let answer = if is_own_coordinator && hook.step() == Step::Begin {
            // A run sends `Begin` to each worker that has joined again.
            Head::Done(Done::default())
        } else if hook.run != self.hook.run
            && !hook.alone
            && self.found.reserved_since.get_or_insert_with(Instant::now).elapsed() < RESERVED
        {
            Head::Failure(Error::Lost("it is ending a call of another run".into()).into())
        } else {
            return Ok(false);
        };
        self.answer_at_once(id, &Head::Hook(hook), answer).map(|()| true)
    }

    /// Gives `answer` to the `request` that has come with the number `id`, while the running one goes on.
    fn answer_at_once(&mut self, id: u64, request: &Head, answer: Head) -> Result<()> {
        self.link.inbox.skip();

        self.audit.answer(subject_of(request), &[], failure_in(&answer))?;
        let _ = self.link.out.try_send(Frame { id, ..answer.into() });
        Ok(())
    }
}
