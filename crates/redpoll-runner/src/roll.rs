//! Waits for workers that come by themselves, as those of a store or a fleet do.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use redpoll_store::wait::Wait;
use redpoll_tensor::text;

use crate::{Call, Notify, Result, Session};

/// How long a wait lasts before it is announced.
pub const QUIET: Duration = Duration::from_millis(500);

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

/// Notices, none of which comes twice in a row.
pub struct Notices {
    notify: Notify,
    last: String,
}

impl Notices {
    /// Those that go to `notify`.
    pub fn new(notify: Notify) -> Self {
        Self { notify, last: String::new() }
    }

    /// Says `notice`, unless that was the last thing said.
    pub fn say(&mut self, notice: String) {
        if notice != self.last {
            (self.notify)(&notice);
            self.last = notice;
        }
    }

    /// What was last said is over, and is news again.
    pub fn forget(&mut self) {
        self.last.clear();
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

/// The time before the first calls, in which workers may show up and run their `setup`.
pub struct HeadStart {
    to_appear: Duration,
    to_prepare: Option<Duration>,
    since: Option<Instant>,
}

impl HeadStart {
    /// It begins with the first question.
    pub fn new(to_appear: Duration, to_prepare: Option<Duration>) -> Self {
        Self { to_appear, to_prepare, since: None }
    }

    /// Whether no target of `calls` is worth waiting for.
    pub fn is_over(
        &mut self,
        calls: &[Call],
        stage: impl Fn(&str) -> Stage,
        notices: &mut Notices,
    ) -> bool {
        let late =
            self.since.get_or_insert_with(Instant::now).elapsed().checked_sub(self.to_appear);
        let is_coming = |name: &&str| match stage(name) {
            Stage::Absent => late.is_none(),
            Stage::Preparing => late.zip(self.to_prepare).is_none_or(|(late, most)| late < most),
            Stage::Ready => false,
        };
        let coming: Vec<_> = calls.iter().map(|call| &*call.target).filter(is_coming).collect();
        if late.is_some() && !coming.is_empty() {
            notices.say(format!("waiting for {} to set up", text::some_of(&coming)));
        }
        coming.is_empty()
    }
}
