//! Decides how long a thread waits before it starts a ready task. The time is an argument.
//!
//! While one thread is blocked, on a core or on Python's lock, the others could run ahead by
//! thousands of quick tasks, whose results would pile up. So they wait for the earliest running
//! task, but for at most [`MAX_DELAY`]: a task that takes longer is really slow, and they go on
//! without it.

use std::time::{Duration, Instant};

use crate::TaskId;

const MAX_DELAY: Duration = Duration::from_millis(2);
/// About how many tasks the mean duration looks back on.
const MEAN_WINDOW: u32 = 64;

pub(crate) struct StartThrottle {
    /// How many large results the extra threads may add to the peak of a single thread.
    slack: f64,
    /// Below this mean duration, tasks gain nothing from running side by side.
    quick: Duration,
    mean: Duration,
    /// The step that is waited for, whether memory is full, and when that wait began.
    awaited: Option<((TaskId, bool), Instant)>,
}

impl StartThrottle {
    pub(crate) fn new(threads: usize, quick: Duration) -> Self {
        // A thread needs room for an input and a result.
        let slack = threads.saturating_sub(1).saturating_mul(2) as f64;
        Self { slack, quick, mean: Duration::ZERO, awaited: None }
    }

    pub(crate) fn on_finish(&mut self, took: Duration) {
        self.mean = (self.mean * (MEAN_WINDOW - 1) + took.min(MAX_DELAY)) / MEAN_WINDOW;
    }

    /// How long to wait before starting a step that comes after the running step `earliest`, and
    /// would hold `excess` large results more than one thread has needed.
    pub(crate) fn delay(&mut self, earliest: TaskId, excess: f64, now: Instant) -> Duration {
        let is_quick = self.mean < self.quick;
        let slack = if is_quick { 0.0 } else { self.slack };
        let is_full = excess > slack;
        if !is_quick && !is_full {
            return Duration::ZERO;
        }
        // A step is waited for at most twice: once for being quick, and once for memory.
        self.awaited.take_if(|((step, was_full), _)| *step != earliest || is_full && !*was_full);
        let (_, since) = self.awaited.get_or_insert(((earliest, is_full), now));
        MAX_DELAY.saturating_sub(now.saturating_duration_since(*since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_memory_waits_for_each_slow_step_once() {
        let (mut throttle, now) = (StartThrottle::new(3, Duration::ZERO), Instant::now());
        assert_eq!(throttle.delay(0, 4.0, now), Duration::ZERO);
        assert_eq!(throttle.delay(0, 5.0, now), MAX_DELAY);
        assert_eq!(throttle.delay(0, 5.0, now + MAX_DELAY / 2), MAX_DELAY / 2);
        assert_eq!(throttle.delay(0, 90.0, now + MAX_DELAY), Duration::ZERO);
        assert_eq!(throttle.delay(1, 90.0, now + MAX_DELAY), MAX_DELAY);
    }

    #[test]
    fn quick_tasks_take_turns_until_some_prove_slow() {
        let (mut throttle, now) =
            (StartThrottle::new(2, Duration::from_micros(100)), Instant::now());
        throttle.on_finish(Duration::from_secs(1));
        assert_eq!(throttle.delay(0, -8.0, now), MAX_DELAY);
        assert_eq!(throttle.delay(0, -8.0, now + MAX_DELAY), Duration::ZERO);
        assert_eq!(throttle.delay(0, 1.0, now + MAX_DELAY), MAX_DELAY);
        (0..8).for_each(|_| throttle.on_finish(Duration::from_millis(1)));
        assert_eq!(throttle.delay(1, 2.0, now), Duration::ZERO);
    }
}
