//! Runs one [`Schedule`] on several threads.
//!
//! No thread hands out tasks: a thread that finishes one takes the next itself.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::throttle::StartThrottle;
use crate::{Schedule, TaskId};

/// One thread's means of running tasks that have results of type `T`.
pub trait ExecutionThread<T> {
    /// Why a task failed, or a thread did not start.
    type Error: Send;

    /// After this long without a call of [`ExecutionThread::idle`], the thread makes one before its
    /// next task. A thread that holds a global lock can let go of the lock there.
    const TIME_SLICE: Duration = Duration::MAX;

    /// Another handle on `value`. It is called under a lock, so it must not block.
    fn share(&self, value: &T) -> T;

    /// Runs `task`, given its inputs in the order of their numbers. [`input_of`] finds one of them.
    fn run(&mut self, task: TaskId, inputs: &[(TaskId, T)]) -> Result<T, Self::Error>;

    /// The bytes that `value` keeps alive, if that can be told. It is not called under a lock.
    fn measure(&self, _value: &T) -> Option<usize> {
        None
    }

    /// Starts one more thread that calls [`Execution::work`].
    fn spawn(&mut self) -> Result<(), Self::Error>;

    /// Calls `wait`, which may block.
    fn idle(&mut self, wait: impl FnOnce() + Send) {
        wait();
    }
}

/// The result of `task`, among the `inputs` of [`ExecutionThread::run`].
pub fn input_of<T>(inputs: &[(TaskId, T)], task: TaskId) -> &T {
    &inputs[inputs.partition_point(|(input, _)| *input < task)].1
}

/// The state that the threads share.
pub struct Execution<T, E> {
    state: Mutex<ExecutionState<T, E>>,
    has_work: Condvar,
    has_ended: Condvar,
}

struct ExecutionState<T, E> {
    schedule: Schedule,
    results: Vec<Option<T>>,
    running: Vec<TaskId>,
    throttle: StartThrottle,
    /// How many more threads may be started.
    spare_threads: usize,
    sleepers: usize,
    /// The sleeping threads that have a timeout, and so will wake by themselves.
    timed_sleepers: usize,
    /// Whether a thread has been woken or spawned, and has not yet looked for work.
    is_waking: bool,
    error: Option<E>,
    stopped: bool,
}

impl<T, E> ExecutionState<T, E> {
    fn is_over(&self) -> bool {
        self.stopped || self.schedule.is_finished()
    }

    /// How long a thread should wait before it starts a step, unless something changes.
    fn delay(&mut self) -> Duration {
        let Some(next) = self.schedule.peek() else { return Duration::MAX };
        let rank = |step: &&TaskId| self.schedule.ranks()[**step as usize];
        match self.running.iter().min_by_key(rank).filter(|step| rank(step) < next) {
            Some(earliest) => {
                self.throttle.delay(*earliest, self.schedule.excess(next), Instant::now())
            }
            None => Duration::ZERO,
        }
    }
}

impl<T: Send, E: Send> Execution<T, E> {
    /// An execution on up to `threads` threads. The caller provides the first.
    ///
    /// While tasks take less than `quick` on average, they run one at a time.
    pub fn new(schedule: Schedule, threads: usize, quick: Duration) -> Self {
        let state = ExecutionState {
            results: schedule.tasks().iter().map(|_| None).collect(),
            throttle: StartThrottle::new(threads, quick),
            schedule,
            running: Vec::new(),
            spare_threads: threads.saturating_sub(1),
            sleepers: 0,
            timed_sleepers: 0,
            is_waking: false,
            error: None,
            stopped: false,
        };
        Self { state: Mutex::new(state), has_work: Condvar::new(), has_ended: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, ExecutionState<T, E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs tasks until all have run, one has failed, or the outputs have been taken.
    ///
    /// No value is dropped under the lock, since dropping may run users' code.
    pub fn work<W: ExecutionThread<T, Error = E>>(&self, thread: &mut W) {
        let (mut inputs, mut released) = (Vec::new(), Vec::new());
        let mut last_idle = Instant::now();
        let mut state = self.lock();
        state.is_waking = false;
        while !state.is_over() {
            let Some(step) = state.delay().is_zero().then(|| state.schedule.start()).flatten()
            else {
                drop(state);
                released.clear();
                thread.idle(|| self.sleep());
                last_idle = Instant::now();
                state = self.lock();
                state.is_waking = false;
                continue;
            };
            state.running.push(step);
            let ExecutionState { schedule, results, .. } = &*state;
            let task = schedule.tasks()[step as usize];
            inputs.extend(schedule.inputs(step).iter().filter_map(|input| {
                let value = results[*input as usize].as_ref()?;
                Some((schedule.tasks()[*input as usize], thread.share(value)))
            }));
            let should_spawn = self.wake_one(&mut state);
            drop(state);

            released.clear();
            if should_spawn {
                // If no thread can be started, the others do its work.
                let _ = thread.spawn();
            }
            inputs.sort_unstable_by_key(|(task, _)| *task);
            let start = Instant::now();
            if start - last_idle > W::TIME_SLICE {
                thread.idle(|| ());
                last_idle = Instant::now();
            }
            let result = thread.run(task, &inputs);
            let took = start.elapsed();
            inputs.clear();
            let bytes = result.as_ref().ok().and_then(|value| thread.measure(value));

            state = self.lock();
            if state.stopped {
                drop(state);
                return;
            }
            state.throttle.on_finish(took);
            let ExecutionState { schedule, results, running, error, stopped, .. } = &mut *state;
            running.retain(|other| *other != step);
            match result {
                Ok(value) => {
                    results[step as usize] = Some(value);
                    schedule.finish(step, bytes, |input| {
                        released.extend(results[input as usize].take())
                    });
                }
                Err(failure) => (*error, *stopped) = (Some(failure), true),
            }
        }
        drop(state);
        released.clear();
        self.has_work.notify_all();
        self.has_ended.notify_all();
    }

    /// Wakes a sleeping thread if there is work for it. Returns whether the caller should spawn a
    /// thread instead. Either way, that thread wakes the next one.
    fn wake_one(&self, state: &mut ExecutionState<T, E>) -> bool {
        let is_idle = state.sleepers > 0 || state.spare_threads > 0;
        if state.is_waking
            || !is_idle
            || state.schedule.peek().is_none()
            || (state.timed_sleepers > 0 && !state.delay().is_zero())
        {
            return false;
        }
        let should_spawn = state.sleepers == 0 && state.spare_threads > 0;
        state.is_waking = should_spawn || state.sleepers > 0;
        state.spare_threads -= usize::from(should_spawn);
        if state.sleepers > 0 {
            self.has_work.notify_one();
        }
        should_spawn
    }

    fn sleep(&self) {
        let mut state = self.lock();
        while let delay = state.delay()
            && !delay.is_zero()
            && !state.is_over()
        {
            let is_timed = usize::from(delay != Duration::MAX);
            (state.sleepers, state.timed_sleepers) =
                (state.sleepers + 1, state.timed_sleepers + is_timed);
            state =
                self.has_work.wait_timeout(state, delay).unwrap_or_else(PoisonError::into_inner).0;
            (state.sleepers, state.timed_sleepers) =
                (state.sleepers - 1, state.timed_sleepers - is_timed);
            state.is_waking = false;
        }
    }

    /// Has other threads do all the work, and returns the outputs or the first error.
    ///
    /// Meanwhile this thread calls `check` once in each `interval`. If that fails, the execution
    /// ends at once, and tasks that are running are not waited for.
    pub fn supervise(
        &self,
        thread: &mut impl ExecutionThread<T, Error = E>,
        interval: Duration,
        mut check: impl FnMut() -> Result<(), E>,
    ) -> Result<Vec<T>, E> {
        let (mut waited, mut is_over) = (thread.spawn(), false);
        while waited.is_ok() && !is_over {
            thread.idle(|| is_over = self.wait(interval));
            if !is_over {
                waited = check();
            }
        }
        let outcome = self.end(|value| thread.share(value));
        waited.and_then(|()| outcome.expect("only this thread ends an execution early"))
    }

    /// Whether the execution is over, after waiting up to `time` for that.
    fn wait(&self, time: Duration) -> bool {
        let ended = self.has_ended.wait_timeout_while(self.lock(), time, |state| !state.is_over());
        ended.unwrap_or_else(PoisonError::into_inner).0.is_over()
    }

    /// Ends the execution, and frees all results. Tasks that are running are not waited for.
    ///
    /// Returns the outputs or a task's error, or `None` if the execution was not yet over.
    pub(crate) fn end(&self, share: impl Fn(&T) -> T) -> Option<Result<Vec<T>, E>> {
        let mut state = self.lock();
        state.stopped = true;
        let (results, error) = (std::mem::take(&mut state.results), state.error.take());
        let outputs = state.schedule.outputs().to_vec();
        drop(state);
        self.has_work.notify_all();
        self.has_ended.notify_all();
        let output = |step: &TaskId| results.get(*step as usize)?.as_ref().map(&share);
        error.map(Err).or_else(|| outputs.iter().map(output).collect::<Option<_>>().map(Ok))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Graph;

    /// A thread whose `spawn` starts nothing, and returns `spawned`.
    struct LoneThread {
        spawned: Result<(), &'static str>,
        idles: usize,
    }

    impl ExecutionThread<()> for LoneThread {
        type Error = &'static str;
        const TIME_SLICE: Duration = Duration::from_millis(1);

        fn share(&self, (): &()) {}

        fn run(&mut self, _: TaskId, _: &[(TaskId, ())]) -> Result<(), Self::Error> {
            std::thread::sleep(2 * Self::TIME_SLICE);
            Ok(())
        }

        fn spawn(&mut self) -> Result<(), Self::Error> {
            self.spawned
        }

        fn idle(&mut self, wait: impl FnOnce() + Send) {
            self.idles += 1;
            wait();
        }
    }

    fn three_tasks() -> Execution<(), &'static str> {
        let graph: Graph = [[]; 3].into_iter().collect();
        Execution::new(Schedule::new(&graph, &[0, 1, 2], &[]).unwrap(), 2, Duration::ZERO)
    }

    #[test]
    fn a_thread_that_cannot_spawn_does_all_the_work_and_yields_between_slices() {
        let (execution, mut thread) = (three_tasks(), LoneThread { spawned: Err("no"), idles: 0 });
        execution.work(&mut thread);
        assert!(thread.idles >= 2);
        assert_eq!(execution.end(|()| ()), Some(Ok(vec![(); 3])));
    }

    #[test]
    fn supervising_ends_with_the_error_of_the_first_spawn_or_of_a_check() {
        for (spawned, error) in [(Err("no thread"), "no thread"), (Ok(()), "interrupt")] {
            let (execution, mut thread) = (three_tasks(), LoneThread { spawned, idles: 0 });
            let outcome = execution.supervise(&mut thread, Duration::ZERO, || Err("interrupt"));
            assert_eq!(outcome, Err(error));
            assert!(execution.wait(Duration::ZERO));
        }
    }
}
