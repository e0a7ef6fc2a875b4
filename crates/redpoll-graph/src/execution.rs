//! Threads that work through one [`Schedule`]. Nobody hands out tasks: a thread that finishes one
//! takes the next itself.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::pace::Pace;
use crate::{Id, Schedule};

/// One thread's means of running tasks.
pub trait Worker {
    /// A task's result.
    type Value: Send;
    /// A task's failure.
    type Error: Send;

    /// Another handle on `value`. It is called under a lock, so it must not block.
    fn share(&self, value: &Self::Value) -> Self::Value;

    /// Runs `task`, given its inputs in the order of their numbers.
    fn run(&mut self, task: Id, inputs: &[(Id, Self::Value)]) -> Result<Self::Value, Self::Error>;

    /// The bytes that `value` keeps alive, if that can be told. It is not called under a lock.
    fn measure(&self, _value: &Self::Value) -> Option<usize> {
        None
    }

    /// Starts one more thread that calls [`Execution::work`]. If it can't, there is one fewer.
    fn recruit(&mut self);

    /// Calls `wait`, which blocks until there may be work.
    fn idle(&mut self, wait: impl FnOnce() + Send) {
        wait();
    }
}

/// The state that the threads share.
pub struct Execution<T, E> {
    state: Mutex<State<T, E>>,
    has_work: Condvar,
    has_ended: Condvar,
}

struct State<T, E> {
    schedule: Schedule,
    results: Vec<Option<T>>,
    running: Vec<Id>,
    pace: Pace,
    /// How many more threads may be started.
    vacancies: usize,
    sleepers: usize,
    /// Those of them that will wake by themselves.
    watchers: usize,
    /// Whether a thread has been called for, and has not yet looked for work.
    summoned: bool,
    error: Option<E>,
    stopped: bool,
}

impl<T, E> State<T, E> {
    fn is_over(&self) -> bool {
        self.stopped || self.schedule.is_finished()
    }

    /// How long a thread should wait before it starts a step, unless something changes.
    fn delay(&mut self) -> Duration {
        let Some(next) = self.schedule.peek() else { return Duration::MAX };
        let rank = |step: &&Id| self.schedule.ranks()[**step as usize];
        match self.running.iter().min_by_key(rank).filter(|step| rank(step) < next) {
            Some(earliest) => {
                self.pace.delay(*earliest, self.schedule.excess(next), Instant::now())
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
        let state = State {
            results: schedule.tasks().iter().map(|_| None).collect(),
            pace: Pace::new(threads, quick),
            schedule,
            running: Vec::new(),
            vacancies: threads.saturating_sub(1),
            sleepers: 0,
            watchers: 0,
            summoned: false,
            error: None,
            stopped: false,
        };
        Self { state: Mutex::new(state), has_work: Condvar::new(), has_ended: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State<T, E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs tasks until all have run, one has failed, or the outputs have been taken.
    ///
    /// No value is dropped under the lock, since dropping may run users' code.
    pub fn work<W: Worker<Value = T, Error = E>>(&self, worker: &mut W) {
        let (mut inputs, mut released) = (Vec::new(), Vec::new());
        let mut state = self.lock();
        state.summoned = false;
        while !state.is_over() {
            let Some(step) = state.delay().is_zero().then(|| state.schedule.start()).flatten()
            else {
                drop(state);
                released.clear();
                worker.idle(|| self.sleep());
                state = self.lock();
                state.summoned = false;
                continue;
            };
            state.running.push(step);
            let State { schedule, results, .. } = &*state;
            let task = schedule.tasks()[step as usize];
            inputs.extend(schedule.inputs(step).iter().filter_map(|input| {
                let value = results[*input as usize].as_ref()?;
                Some((schedule.tasks()[*input as usize], worker.share(value)))
            }));
            let recruits = self.summon(&mut state);
            drop(state);

            released.clear();
            if recruits {
                worker.recruit();
            }
            inputs.sort_unstable_by_key(|(task, _)| *task);
            let start = Instant::now();
            let result = worker.run(task, &inputs);
            let took = start.elapsed();
            inputs.clear();
            let bytes = result.as_ref().ok().and_then(|value| worker.measure(value));

            state = self.lock();
            if state.stopped {
                drop(state);
                return;
            }
            state.pace.on_finish(took);
            let State { schedule, results, running, error, stopped, .. } = &mut *state;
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

    /// Wakes a thread if there is work for it, or says that a new one is wanted. That thread will
    /// call the next.
    fn summon(&self, state: &mut State<T, E>) -> bool {
        let is_idle = state.sleepers > 0 || state.vacancies > 0;
        if state.summoned
            || !is_idle
            || state.schedule.peek().is_none()
            || (state.watchers > 0 && !state.delay().is_zero())
        {
            return false;
        }
        let recruits = state.sleepers == 0 && state.vacancies > 0;
        state.summoned = recruits || state.sleepers > 0;
        state.vacancies -= usize::from(recruits);
        if state.sleepers > 0 {
            self.has_work.notify_one();
        }
        recruits
    }

    fn sleep(&self) {
        let mut state = self.lock();
        while let delay = state.delay()
            && !delay.is_zero()
            && !state.is_over()
        {
            let watches = usize::from(delay != Duration::MAX);
            (state.sleepers, state.watchers) = (state.sleepers + 1, state.watchers + watches);
            state =
                self.has_work.wait_timeout(state, delay).unwrap_or_else(PoisonError::into_inner).0;
            (state.sleepers, state.watchers) = (state.sleepers - 1, state.watchers - watches);
            state.summoned = false;
        }
    }

    /// Whether the execution is over, after waiting up to `time` for that.
    pub fn wait(&self, time: Duration) -> bool {
        let ended = self.has_ended.wait_timeout_while(self.lock(), time, |state| !state.is_over());
        ended.unwrap_or_else(PoisonError::into_inner).0.is_over()
    }

    /// Ends the execution, and frees all results. Tasks that are running are not waited for.
    ///
    /// It gives the outputs or a task's error; `None` if it came too early for either.
    pub fn end(&self, share: impl Fn(&T) -> T) -> Option<Result<Vec<T>, E>> {
        let mut state = self.lock();
        state.stopped = true;
        let (results, error) = (std::mem::take(&mut state.results), state.error.take());
        let outputs = state.schedule.outputs().to_vec();
        drop(state);
        self.has_work.notify_all();
        self.has_ended.notify_all();
        let output = |step: &Id| results.get(*step as usize)?.as_ref().map(&share);
        error.map(Err).or_else(|| outputs.iter().map(output).collect::<Option<_>>().map(Ok))
    }
}
