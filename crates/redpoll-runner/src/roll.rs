//! Waits for workers that come by themselves, as those of a store or a fleet do.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use redpoll_sys::notice::{Notices, Notify, QUIET};
use redpoll_sys::text;
use redpoll_sys::wait::Wait;

use crate::{Call, Result, Session};

/// Who is there.
pub struct Roll {
    /// The workers that can serve, the first to have joined first.
    pub names: Vec<String>,
    /// Where others can join.
    pub place: String,
}

impl Roll {
    /// The notice for calls whose `targets` are absent. A misspelt name stands out in it.
    pub fn waiting_for(mut self, mut targets: Vec<&str>) -> String {
        targets.sort_by_key(|name| text::name_order(name));
        self.names.sort_unstable();
        let joined = match self.names.is_empty() {
            true => String::new(),
            false => format!(" (joined: {})", text::first_of(&self.names, 10)),
        };
        format!("waiting for {} to join at {}{joined}", text::some_of(&targets), self.place)
    }
}

/// Waits until `known` and those that are there make `count` workers, and gives the others: shorter
/// names first, then in byte order. There are at most `most` in all. `None` if any name will do.
pub fn enlist(
    session: &mut dyn Session,
    known: &[String],
    (count, most): (usize, usize),
    notify: &Notify,
) -> Result<Option<Vec<String>>> {
    let (wait, mut notices) = (Wait::start(), Notices::new(notify.clone()));
    let old: HashSet<_> = known.iter().collect();
    while let Some(Roll { names, place }) = session.roll()? {
        let new = names.iter().filter(|name| !old.contains(name));
        let mut roster: Vec<_> = known.iter().chain(new).take(most).cloned().collect();
        if roster.len() >= count {
            roster.sort_by(|a, b| text::name_order(a).cmp(&text::name_order(b)));
            return Ok(Some(roster));
        }
        if wait.elapsed() > QUIET {
            let joined = roster.len();
            notices.say(format!("waiting for workers at {place}: {joined} of {count} have joined"));
        }
        wait.pause()?;
    }
    Ok(None)
}

/// How far a worker is from its first call.
#[allow(missing_docs)]
pub enum Stage {
    Absent,
    Preparing,
    Ready,
}

/// The time before calls, in which workers may show up and run their `setup`.
///
/// Every worker gets it before the first calls, and again after one of its calls was cut off. Cutting
/// a call off ends the app's process, and the new process runs `setup` again. If that time counted
/// against the next call, the worker might be cut off in every round.
pub struct HeadStart {
    to_appear: Duration,
    to_prepare: Option<Duration>,
    /// When the wait that is under way began.
    since: Option<Instant>,
    is_first: bool,
    /// The targets whose calls were cut off, and when.
    cut_off: HashMap<String, Instant>,
}

impl HeadStart {
    /// It begins with the first question.
    pub fn new(to_appear: Duration, to_prepare: Option<Duration>) -> Self {
        Self { to_appear, to_prepare, since: None, is_first: true, cut_off: HashMap::new() }
    }

    /// Whether the first calls have yet to be made.
    pub fn is_first(&self) -> bool {
        self.is_first
    }

    /// Gives `target`, whose call has been cut off, a head start before its next.
    pub fn on_cut_off(&mut self, target: String) {
        self.cut_off.insert(target, Instant::now());
    }

    /// The targets of `calls` that get a head start, or `None` if the calls can be made at once.
    pub fn targets<'a>(&self, calls: &'a [Call]) -> Option<Vec<&'a str>> {
        let all = calls.iter().map(|call| &*call.target);
        let targets: Vec<_> =
            all.filter(|name| self.is_first || self.cut_off.contains_key(*name)).collect();
        (self.is_first || !targets.is_empty()).then_some(targets)
    }

    /// Whether none of `targets` is worth waiting for. `stage` is also given the time since the
    /// target's call was cut off, if it was.
    pub fn is_over(
        &mut self,
        targets: &[&str],
        stage: impl Fn(&str, Option<Duration>) -> Stage,
        notices: &mut Notices,
    ) -> bool {
        let late =
            self.since.get_or_insert_with(Instant::now).elapsed().checked_sub(self.to_appear);
        let is_coming =
            |name: &&str| match stage(name, self.cut_off.get(*name).map(Instant::elapsed)) {
                Stage::Absent => self.is_first && late.is_none(),
                Stage::Preparing => {
                    late.zip(self.to_prepare).is_none_or(|(late, most)| late < most)
                }
                Stage::Ready => false,
            };
        let coming: Vec<_> = targets.iter().copied().filter(is_coming).collect();
        if coming.is_empty() {
            (self.is_first, self.since) = (false, None);
            targets.iter().for_each(|name| _ = self.cut_off.remove(*name));
        } else if late.is_some() {
            notices.say(format!("waiting for {} to set up", text::some_of(&coming)));
        }
        coming.is_empty()
    }
}
