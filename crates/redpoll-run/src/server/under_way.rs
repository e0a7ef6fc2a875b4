//! An asynchronous run's calls that have begun, and the order in which a step takes them. It does no I/O
//! with clients, which are given by their indices in the roster.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use redpoll_aggregate::Baseline;
use redpoll_runner::{Call, Reply};
use redpoll_sys::Error as DataError;
use redpoll_tensor::{Dict, KeptValue, Model, Retention, Spool};
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::client::save::Save;
use redpoll_worker::{Fault, Origin, hardware};

use super::attendance::Attendance;
use super::input::SharedInput;
use super::payload::bytes_sent_for;
use crate::Result;
use crate::folder::{CallsRecord, RecordedCall, RecordedStart};
use crate::policy::OpenCalls;

/// What is added to a client's index to give its call's id. An evaluation's ids are the indices themselves.
const FIRST_ID: usize = usize::MAX / 2;

/// The bytes of one round's answers that wait for their turn in memory.
const MEMORY: usize = 16 << 20;

/// A model or a step of up to so many bytes stays in memory while calls need it, and a larger one in a file.
pub(crate) const SMALL_MODEL: usize = 256 << 10;

pub(crate) struct UnderWay {
    pub(super) calls: BTreeMap<usize, TrainingCall>,
    /// By the round in which they began.
    pub(super) starts: BTreeMap<u64, CallStart>,
    counts: BTreeMap<String, u64>,
    /// How many calls the run has begun.
    pub(super) begun: u64,
    /// The calls whose turn is known, by that turn and their client's name. A simulation's turn is the
    /// bits of the call's end, and a real worker's is the count of arrivals.
    turns: BTreeSet<(u64, String, usize)>,
    arrivals: u64,
    /// The calls that the session has.
    open: BTreeSet<usize>,
    /// Whether the session has had any call.
    pub(super) has_submitted: bool,
    pub(super) attendance: Attendance,
    /// How many of a simulation's next calls are executed at least, so that no core is idle.
    pub(super) lookahead: usize,
    retention: Retention,
}

pub(super) struct TrainingCall {
    pub(super) record: RecordedCall,
    pub(super) progress: CallProgress,
}

pub(super) enum CallProgress {
    /// The session has not been given it yet.
    Waiting,
    Open(OpenTraining),
    Ended(EndedTraining),
}

pub(super) struct OpenTraining {
    /// Its deadline, and the one more try that a crash gets.
    pub(super) timing: OpenCalls,
    began: Instant,
    next: Save,
}

pub(super) struct EndedTraining {
    /// The answer, the save that the client was told to make, and the answer's limit.
    pub(super) result: Result<(KeptValue, Save, ReplyLimit), Fault>,
    pub(super) time: Range<Instant>,
    pub(super) origin: Origin,
    pub(super) bytes_down: u64,
}

/// What the calls that begin in one round are sent.
pub(super) struct CallStart {
    pub(super) baseline: Baseline,
    pub(super) config: Dict,
    /// Their shared value, once it has been made.
    pub(super) shared: Option<SharedForRoster>,
}

/// A shared value tells clients the roster's size, so it is made anew when the roster has grown.
pub(super) struct SharedForRoster {
    pub(super) input: SharedInput,
    pub(super) roster_size: usize,
}

impl EndedTraining {
    fn failed(cause: &str, began: Instant) -> Self {
        let (result, time) = (Err(Fault::new("Error", cause)), began..Instant::now());
        Self { result, time, origin: Origin::default(), bytes_down: 0 }
    }
}

impl UnderWay {
    /// No calls. Answers that wait for their turn may lie in `scratch`.
    pub(crate) fn new(scratch: PathBuf) -> Self {
        let (calls, starts, counts, begun, turns, arrivals, open, has_submitted, attendance) =
            Default::default();
        let retention = Retention::new(MEMORY, Spool::new(scratch));
        Self {
            calls,
            starts,
            counts,
            begun,
            turns,
            arrivals,
            open,
            has_submitted,
            attendance,
            lookahead: 2 * hardware::cores(),
            retention,
        }
    }

    /// Takes over the calls in `record` whose clients are in the roster `names`. `model_of` gives a
    /// round's model. In a simulation `now` is the clock's time, and calls that real workers had begun
    /// end then.
    pub(crate) fn restore(
        &mut self,
        record: CallsRecord,
        names: &[String],
        now: Option<f64>,
        model_of: impl Fn(u64) -> Result<Model>,
    ) -> Result<()> {
        (self.begun, self.counts) = (record.counts.values().sum(), record.counts);
        for RecordedStart { round, config } in record.starts {
            let baseline = Baseline::new(model_of(round.saturating_sub(1))?)?;
            self.starts.insert(round, CallStart { baseline, config, shared: None });
        }
        let recorded =
            record.calls.into_iter().filter(|call| self.starts.contains_key(&call.round));
        let mut calls: BTreeMap<_, _> = recorded.map(|it| (it.client.clone(), it)).collect();
        for (index, name) in names.iter().enumerate() {
            if let Some(call) = calls.remove(name) {
                let end = now.map(|now| call.end.unwrap_or(now));
                self.add(
                    index,
                    RecordedCall { end, failure: call.failure.filter(|_| end.is_some()), ..call },
                );
            }
        }
        Ok(())
    }

    /// What a checkpoint keeps, unless no call has ever begun.
    pub(crate) fn record(&self) -> Option<CallsRecord> {
        let start = |(round, start): (&u64, &CallStart)| RecordedStart {
            round: *round,
            config: start.config.clone(),
        };
        (self.begun > 0).then(|| CallsRecord {
            calls: self.calls.values().map(|call| call.record.clone()).collect(),
            starts: self.starts.iter().map(start).collect(),
            counts: self.counts.clone(),
        })
    }

    /// Whether `call` is one of these.
    pub(super) fn owns(call: &Call) -> bool {
        call.id >= FIRST_ID
    }

    pub(super) fn id_of(index: usize) -> usize {
        FIRST_ID + index
    }

    /// Counts a new call of `client`, and gives how many it has had before.
    pub(super) fn count_call(&mut self, client: &str) -> u64 {
        let count = self.counts.entry(client.into()).or_default();
        (self.begun, *count) = (self.begun + 1, *count + 1);
        *count - 1
    }

    pub(super) fn add(&mut self, index: usize, record: RecordedCall) {
        // Floats that are not negative sort as their bits do.
        self.turns.extend(record.end.map(|end| (end.to_bits(), record.client.clone(), index)));
        let failed =
            record.failure.as_ref().map(|cause| EndedTraining::failed(cause, Instant::now()));
        let progress = failed.map_or(CallProgress::Waiting, CallProgress::Ended);
        self.calls.insert(index, TrainingCall { record, progress });
    }

    /// Frees what no call needs any more.
    pub(super) fn end_round(&mut self) {
        let rounds_of = |counts: fn(&CallProgress) -> bool| -> BTreeSet<_> {
            self.calls
                .values()
                .filter(|call| counts(&call.progress))
                .map(|call| call.record.round)
                .collect()
        };
        let (needed, unsent) =
            (rounds_of(|_| true), rounds_of(|it| matches!(it, CallProgress::Waiting)));
        self.starts.retain(|round, start| {
            start.shared.take_if(|_| !unsent.contains(round));
            needed.contains(round)
        });
        self.retention.reset();
    }

    /// The clients whose calls' turn is known, in that order.
    pub(super) fn in_turn(&self) -> impl Iterator<Item = usize> {
        self.turns.iter().map(|(.., index)| *index)
    }

    /// Takes out the call whose turn it is, if it has ended.
    pub(super) fn take_next(&mut self) -> Option<(usize, RecordedCall, EndedTraining)> {
        let index = self.in_turn().next()?;
        match self.calls.remove(&index)? {
            TrainingCall { record, progress: CallProgress::Ended(ended) } => {
                self.turns.pop_first();
                Some((index, record, ended))
            }
            call => {
                self.calls.insert(index, call);
                None
            }
        }
    }

    /// Whether the client's worker is there, and could take another call at once.
    pub(super) fn is_free(&self, index: usize) -> bool {
        !self.open.contains(&index) && !self.attendance.is_away(index)
    }

    /// The clients whose calls are open, and whose workers have left.
    pub(super) fn abandoned(&self) -> Vec<usize> {
        self.open.iter().copied().filter(|index| self.attendance.has_left(*index)).collect()
    }

    pub(super) fn has_open_calls(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn open_calls(&mut self) -> impl Iterator<Item = (usize, &mut OpenTraining)> {
        self.calls.iter_mut().filter_map(|(index, call)| match &mut call.progress {
            CallProgress::Open(open) => Some((*index, open)),
            _ => None,
        })
    }

    pub(super) fn forget_open_calls(&mut self) {
        for index in std::mem::take(&mut self.open) {
            self.calls.entry(index).and_modify(|call| call.progress = CallProgress::Waiting);
        }
    }

    /// Hears that the session has the call, whose client is to make the save `next`.
    pub(super) fn on_submitted(&mut self, index: usize, next: Save, deadline: Option<Duration>) {
        let began = Instant::now();
        let open = OpenTraining { timing: OpenCalls::new(&[index], deadline, began), began, next };
        self.calls.entry(index).and_modify(|call| call.progress = CallProgress::Open(open));
        self.open.insert(index);
        self.has_submitted = true;
    }

    /// Hears of a `reply`. Gives its call, if that is to be made again.
    pub(super) fn on_reply(
        &mut self,
        reply: Reply,
        held_up_until: Option<Instant>,
    ) -> Result<Option<Call>> {
        let Reply { call, outcome, began, at, origin, .. } = reply;
        let index = call.id - FIRST_ID;
        let Some(TrainingCall { progress: CallProgress::Open(open), .. }) =
            self.calls.get_mut(&index)
        else {
            return Ok(None);
        };
        open.timing.on_poll(Instant::now());
        let Some(result) = open.timing.on_reply(index, outcome, at, held_up_until) else {
            return Ok(Some(call));
        };
        // Until its turn comes, the app may change the arrays that an answer has lent.
        let result = match result.map(|answer| self.retention.keep(answer)) {
            Ok(Err(error @ DataError::Invalid(_))) => Err(error.into()),
            Ok(kept) => Ok((kept?, open.next.clone(), call.limit)),
            Err(fault) => Err(fault),
        };
        let (time, bytes_down) = (began.unwrap_or(open.began)..at, bytes_sent_for(&call, &origin));
        self.end(index, EndedTraining { result, time, origin, bytes_down });
        Ok(None)
    }

    /// Ends any call of the client at `index` as a failure, even if it has an answer.
    pub(super) fn give_up(&mut self, index: usize, cause: &str) {
        let began = match self.calls.get(&index).map(|call| &call.progress) {
            Some(CallProgress::Open(open)) => open.began,
            _ => Instant::now(),
        };
        self.end(index, EndedTraining::failed(cause, began));
        self.calls.entry(index).and_modify(|call| call.record.failure = Some(cause.into()));
    }

    fn end(&mut self, index: usize, ended: EndedTraining) {
        let Some(call) = self.calls.get_mut(&index) else { return };
        if call.record.end.is_none() && !matches!(call.progress, CallProgress::Ended(_)) {
            self.arrivals += 1;
            self.turns.insert((self.arrivals, String::new(), index));
        }
        call.progress = CallProgress::Ended(ended);
        self.open.remove(&index);
    }
}
