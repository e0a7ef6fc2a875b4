//! Runs one [`Schedule`] on several threads.
//!
//! No thread hands out tasks: a thread that finishes one takes the next itself.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::throttle::StartThrottle;
use crate::{Schedule, TaskId};

/// One thread's means of running tasks.
pub trait ExecutionThread {
    /// A task's result.
    type Value: Send;
    /// A task's failure.
    type Error: Send;

    /// Another handle on `value`. It is called under a lock, so it must not block.
    fn share(&self, value: &Self::Value) -> Self::Value;

    /// Runs `task`, given its inputs in the order of their numbers.
    fn run(
        &mut self,
        task: TaskId,
        inputs: &[(TaskId, Self::Value)],
    ) -> Result<Self::Value, Self::Error>;

    /// The bytes that `value` keeps alive, if that can be told. It is not called under a lock.
    fn measure(&self, _value: &Self::Value) -> Option<usize> {
        None
    }

    /// Starts one more thread that calls [`Execution::work`]. If it can't, there is one fewer.
    fn spawn(&mut self);

    /// Calls `wait`, which blocks until there may be work.
    fn idle(&mut self, wait: impl FnOnce() + Send) {
        wait();
    }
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
    pub fn work<W: ExecutionThread<Value = T, Error = E>>(&self, thread: &mut W) {
        let (mut inputs, mut released) = (Vec::new(), Vec::new());
        let mut state = self.lock();
        state.is_waking = false;
        while !state.is_over() {
            let Some(step) = state.delay().is_zero().then(|| state.schedule.start()).flatten()
            else {
                drop(state);
                released.clear();
                thread.idle(|| self.sleep());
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
                thread.spawn();
            }
            inputs.sort_unstable_by_key(|(task, _)| *task);
            let start = Instant::now();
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

    /// Whether the execution is over, after waiting up to `time` for that.
    pub fn wait(&self, time: Duration) -> bool {
        let ended = self.has_ended.wait_timeout_while(self.lock(), time, |state| !state.is_over());
        ended.unwrap_or_else(PoisonError::into_inner).0.is_over()
    }

    /// Ends the execution, and frees all results. Tasks that are running are not waited for.
    ///
    /// Returns the outputs or a task's error, or `None` if the execution was not yet over.
    pub fn end(&self, share: impl Fn(&T) -> T) -> Option<Result<Vec<T>, E>> {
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
