//! When a thread should wait, though a task is ready. It is told the time.
//!
//! While one thread is held up, for a core or for Python's lock, the others could race ahead by
//! thousands of quick tasks, whose results would pile up. So they wait for the earliest running task,
//! but only briefly: one that takes longer is slow in earnest, and they go on without it.

use std::time::{Duration, Instant};

use crate::Id;

const PATIENCE: Duration = Duration::from_millis(2);
/// About how many tasks the mean duration looks back on.
const MEMORY: u32 = 64;

pub(crate) struct Pace {
    /// How many large results the further threads may add to the peak of one.
    slack: f64,
    /// Below this mean duration, tasks gain nothing from running side by side.
    quick: Duration,
    mean: Duration,
    /// The step that is waited for, whether memory is full, and since when both are so.
    laggard: Option<((Id, bool), Instant)>,
}

impl Pace {
    pub(crate) fn new(threads: usize, quick: Duration) -> Self {
        // A thread needs room for an input and a result.
        let slack = threads.saturating_sub(1).saturating_mul(2) as f64;
        Self { slack, quick, mean: Duration::ZERO, laggard: None }
    }

    pub(crate) fn on_finish(&mut self, took: Duration) {
        self.mean = (self.mean * (MEMORY - 1) + took.min(PATIENCE)) / MEMORY;
    }

    /// How long to wait before starting a step that comes after the running step `earliest`, and
    /// would hold `excess` large results more than one thread has needed.
    pub(crate) fn delay(&mut self, earliest: Id, excess: f64, now: Instant) -> Duration {
        let is_quick = self.mean < self.quick;
        let slack = if is_quick { 0.0 } else { self.slack };
        let is_full = excess > slack;
        if !is_quick && !is_full {
            return Duration::ZERO;
        }
        // A step is waited for at most twice: once for being quick, and once for memory.
        self.laggard.take_if(|((step, was_full), _)| *step != earliest || is_full && !*was_full);
        let (_, since) = self.laggard.get_or_insert(((earliest, is_full), now));
        PATIENCE.saturating_sub(now.saturating_duration_since(*since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_memory_waits_for_each_laggard_once() {
        let (mut pace, now) = (Pace::new(3, Duration::ZERO), Instant::now());
        assert_eq!(pace.delay(0, 4.0, now), Duration::ZERO);
        assert_eq!(pace.delay(0, 5.0, now), PATIENCE);
        assert_eq!(pace.delay(0, 5.0, now + PATIENCE / 2), PATIENCE / 2);
        assert_eq!(pace.delay(0, 90.0, now + PATIENCE), Duration::ZERO);
        assert_eq!(pace.delay(1, 90.0, now + PATIENCE), PATIENCE);
    }

    #[test]
    fn quick_tasks_take_turns_until_some_prove_slow() {
        let (mut pace, now) = (Pace::new(2, Duration::from_micros(100)), Instant::now());
        pace.on_finish(Duration::from_secs(1));
        assert_eq!(pace.delay(0, -8.0, now), PATIENCE);
        assert_eq!(pace.delay(0, -8.0, now + PATIENCE), Duration::ZERO);
        assert_eq!(pace.delay(0, 1.0, now + PATIENCE), PATIENCE);
        (0..8).for_each(|_| pace.on_finish(Duration::from_millis(1)));
        assert_eq!(pace.delay(1, 2.0, now), Duration::ZERO);
    }
}
