//! Keeps `concurrency` calls of an asynchronous run under way: finds out who is there, and calls idle
//! clients.

use std::collections::BTreeSet;

use redpoll_runner::Presence;
use redpoll_sys::notice::{Notices, QUIET};
use redpoll_sys::text;
use redpoll_sys::wait::Wait;
use redpoll_worker::seeds;

use super::clock::TimedTry;
use super::state::ServerCore;

use crate::Result;
use crate::folder::RecordedCall;
use crate::policy::ABSENT;
use crate::shares::quorum_of;

impl ServerCore {
    /// Begins calls until `concurrency` are under way, of idle clients that are not `resting`.
    pub(super) fn begin_calls(
        &mut self,
        concurrency: usize,
        resting: &BTreeSet<usize>,
    ) -> Result<()> {
        let has_looked = self.look_for_workers()?;
        let (under_way, roster) = (&self.tools.under_way, self.start.plan.names.len());
        let free_places = concurrency.saturating_sub(under_way.calls.len());
        if free_places == 0 && !has_looked {
            return Ok(());
        }
        let mut excluded: Vec<_> = under_way.calls.keys().chain(resting).copied().collect();
        // If nobody is there, absent workers are called, and the runner says whom it waits for.
        let is_anyone_there = under_way.attendance.away().count() < roster;
        if is_anyone_there {
            excluded.extend(under_way.attendance.away());
        }
        excluded.sort_unstable();
        excluded.dedup();
        if has_looked && is_anyone_there {
            // A call whose worker has left is given up if another client can take its place.
            let spare = (roster - excluded.len()).saturating_sub(free_places);
            let mut abandoned = under_way.abandoned().into_iter().take(spare);
            abandoned.try_for_each(|index| self.cut_off(index, ABSENT))?;
        }
        while self.tools.under_way.calls.len() < concurrency && excluded.len() < roster {
            let mut stream = seeds::stream(
                self.start.plan.settings.seed,
                self.tools.under_way.begun,
                "asynchronous",
                "",
            );
            let rank = (seeds::next_word(&mut stream) % (roster - excluded.len()) as u64) as usize;
            // The idle client of that rank comes after this many excluded ones.
            let skipped = excluded
                .iter()
                .enumerate()
                .take_while(|(before, index)| **index <= rank + before)
                .count();
            excluded.insert(skipped, rank + skipped);
            self.begin_call(rank + skipped)?;
        }
        Ok(())
    }

    fn begin_call(&mut self, index: usize) -> Result<()> {
        let (client, round) = (self.start.plan.names[index].clone(), self.start.number);
        let count = self.tools.under_way.count_call(&client);
        let timed = TimedTry { round, call: count, failed_tries: 0, config: &self.start.config };
        let ending = self.start.clock.map(|clock| clock.end_of(&self.start.plan, index, &timed));
        let (end, fault) = ending.transpose()?.unzip();
        let failure = fault.flatten().map(|fault| fault.detail);
        if self.start.plan.simulates && failure.is_none() {
            let model = self.shared_input(round)?.model;
            self.round.bytes_down += self.tools.downlink.send_to_simulated(index, model.as_deref());
        }
        self.tools.under_way.add(index, RecordedCall { client, round, count, end, failure });
        Ok(())
    }

    /// Finds out which real workers are there, unless it has just done so. Gives whether it has looked.
    pub(super) fn look_for_workers(&mut self) -> Result<bool> {
        let is_idle = self.tools.under_way.calls.is_empty();
        if self.start.plan.simulates || !self.tools.under_way.attendance.is_outdated(is_idle) {
            return Ok(false);
        }
        let present = match self.start.plan.is_open {
            true => self.available(is_idle)?.into_iter().collect(),
            false if self.tools.under_way.attendance.has_looked() => self.present_members()?.0,
            false => self.wait_for_quorum()?,
        };
        let (plan, attendance) = (&self.start.plan, &mut self.tools.under_way.attendance);
        attendance.on_look(&present, plan.names.len());
        let left: Vec<_> =
            attendance.take_unreported().into_iter().map(|index| &plan.names[index]).collect();
        if !left.is_empty() && !plan.is_open {
            (plan.notify)(&format!(
                "the run goes on without {}, for as long as no worker of that name is there",
                text::first_of(&left, 10)
            ));
        }
        Ok(true)
    }

    /// The clients of a fixed roster whose workers are there, and the runner's whole list of workers.
    fn present_members(&mut self) -> Result<(BTreeSet<usize>, Option<Presence>)> {
        let presence = self.tools.session.presence()?;
        let names = presence.iter().flat_map(|it| &it.names);
        Ok((names.filter_map(|name| self.index_of(name)).collect(), presence))
    }

    /// Waits until the quorum of a fixed roster is there, or for the deadline. Gives those that are.
    fn wait_for_quorum(&mut self) -> Result<BTreeSet<usize>> {
        let (plan, wait) = (self.start.plan.clone(), Wait::start());
        let (least, mut notices) =
            (quorum_of(plan.settings.quorum, plan.names.len()), Notices::new(plan.notify.clone()));
        loop {
            let (present, presence) = self.present_members()?;
            if present.len() >= least
                || plan.settings.deadline.is_some_and(|most| wait.elapsed() > most)
            {
                return Ok(present);
            }
            if let Some(presence) = presence.filter(|_| wait.elapsed() > QUIET) {
                let missing = (0..plan.names.len()).filter(|index| !present.contains(index));
                notices
                    .say(presence.waiting_for(missing.map(|index| &*plan.names[index]).collect()));
            }
            wait.pause()?;
        }
    }
}
