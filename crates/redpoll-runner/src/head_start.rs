//! Gives the workers of a store or a fleet the time to show up and set up, before their calls.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redpoll_sys::notice::Notices;
use redpoll_sys::text;

use crate::Call;

/// How far a worker is from its first call.
#[allow(missing_docs)]
pub enum Readiness {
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
    /// Workers get the time `to_appear`, and then `to_prepare`. It runs from the first call of
    /// [`HeadStart::is_over`].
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

    /// Whether none of `targets` is worth waiting for. `readiness` is also given the time since the
    /// target's call was cut off, if it was.
    pub fn is_over(
        &mut self,
        targets: &[&str],
        readiness: impl Fn(&str, Option<Duration>) -> Readiness,
        notices: &mut Notices,
    ) -> bool {
        let late =
            self.since.get_or_insert_with(Instant::now).elapsed().checked_sub(self.to_appear);
        let is_coming =
            |name: &&str| match readiness(name, self.cut_off.get(*name).map(Instant::elapsed)) {
                Readiness::Absent => self.is_first && late.is_none(),
                Readiness::Preparing => {
                    late.zip(self.to_prepare).is_none_or(|(late, most)| late < most)
                }
                Readiness::Ready => false,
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
