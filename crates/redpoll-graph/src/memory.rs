//! Estimates the bytes that a running graph holds, to tell when a new plan is worth its cost.
//!
//! A task's result is expected to be as large as those of its *group* have been on average: the
//! tasks of its kind that have one reader, or those that have several.

use crate::order::SMALL;
use crate::{Graph, TaskId, TaskKind};

/// The assumed bytes of a large result, until a result has been measured.
const NOMINAL: f32 = 1024.0;
/// A new plan takes time for each task that is left. So it is made only once the results since the
/// last plan add up to this many bytes for each of those tasks. The number rises with each plan.
const FIRST_THRESHOLD: f64 = 64.0;
const THRESHOLD_GROWTH: f64 = 1.5;
/// Before a new plan is made, the live bytes must have grown by this factor, plus one large result.
const GROWTH: f64 = 1.1;
/// While no result has this many bytes, the objects themselves take most of the memory. The first
/// plan keeps the count of objects low, so no new plan is made.
const MIN_BYTES_TO_REPLAN: f32 = 1024.0;

#[derive(Clone, Copy, Default)]
struct SizeGroup {
    members: u32,
    /// How many members have been measured, and their mean.
    count: u32,
    mean: f32,
    /// The mean that the order was planned for, if any was known then.
    planned: Option<f32>,
}

pub(crate) struct MemoryEstimate {
    /// By step. Plain values are in no group.
    group_of: Vec<Option<u32>>,
    groups: Vec<SizeGroup>,
    /// By step, as a share of a large result: its size while none of its group has been measured.
    guesses: Vec<f32>,
    /// By step: the expected bytes of a running step, and the measured bytes of a finished one.
    bytes: Vec<f32>,
    /// The bytes of the results that are alive or being made.
    alive: f64,
    /// The largest result, and the largest of a group with several members.
    largest: f32,
    largest_common: f32,
    /// Since the last plan: the fewest live bytes, the bytes made, and whether a group's mean was
    /// unknown to the plan or off by more than a factor of 2.
    least: f64,
    made: f64,
    is_misestimated: bool,
    threshold: f64,
}

impl MemoryEstimate {
    /// Each argument has an entry for each step. Without `kinds`, all steps are one group.
    pub(crate) fn new(kinds: &[TaskKind], readers: &Graph, guesses: Vec<f32>) -> Self {
        let group = |step: TaskId| match kinds.get(step as usize) {
            Some(TaskKind::Layer(kind) | TaskKind::Function(kind)) => {
                Some(2 * kind + u32::from(readers.of(step).len() > 1))
            }
            Some(TaskKind::Data) => None,
            None => Some(0),
        };
        let group_of: Vec<_> = readers.ids().map(group).collect();
        let count = group_of.iter().flatten().max().map_or(0, |last| *last as usize + 1);
        let mut groups = vec![SizeGroup::default(); count];
        group_of.iter().flatten().for_each(|group| groups[*group as usize].members += 1);
        Self {
            group_of,
            groups,
            guesses,
            bytes: vec![0.0; readers.len()],
            alive: 0.0,
            largest: 0.0,
            largest_common: 0.0,
            least: 0.0,
            made: 0.0,
            is_misestimated: false,
            threshold: FIRST_THRESHOLD,
        }
    }

    pub(crate) fn alive(&self) -> f64 {
        self.alive
    }

    /// The bytes of a large result. Groups with several members come first, so that a single huge
    /// result, such as an open file that reports the size of its data, can't make chunks look
    /// small.
    pub(crate) fn unit(&self) -> f32 {
        [self.largest_common, self.largest]
            .into_iter()
            .find(|bytes| *bytes > 0.0)
            .unwrap_or(NOMINAL)
    }

    /// The bytes of a step that has started.
    pub(crate) fn bytes(&self, step: TaskId) -> f32 {
        self.bytes[step as usize]
    }

    /// The bytes that `step` will make, by a high and a low estimate.
    ///
    /// The low one assumes that an unknown size is small. A plan then tries such a step early, and
    /// the next plan knows its size.
    pub(crate) fn expected(&self, step: TaskId) -> [f32; 2] {
        match self.group_of[step as usize].map(|group| self.groups[group as usize]) {
            None => [0.0; 2],
            Some(SizeGroup { count: 0, .. }) => {
                [self.guesses[step as usize], SMALL].map(|share| share * self.unit())
            }
            Some(SizeGroup { mean, .. }) => [mean; 2],
        }
    }

    pub(crate) fn on_start(&mut self, step: TaskId) {
        self.set(step, self.expected(step)[0]);
    }

    pub(crate) fn on_measure(&mut self, step: TaskId, bytes: usize) {
        let Some(group) = self.group_of[step as usize] else { return };
        let bytes = bytes as f32;
        self.set(step, bytes);
        self.largest = self.largest.max(bytes);
        self.made += f64::from(bytes);
        let SizeGroup { members, count, mean, planned } = &mut self.groups[group as usize];
        if *members > 2 {
            self.largest_common = self.largest_common.max(bytes);
        }
        *count += 1;
        *mean += (bytes - *mean) / *count as f32;
        self.is_misestimated |= planned.is_none_or(|old| *mean > 2.0 * old || old > 2.0 * *mean);
    }

    pub(crate) fn on_release(&mut self, step: TaskId) {
        self.alive -= f64::from(self.bytes(step));
        self.least = self.least.min(self.alive);
    }

    fn set(&mut self, step: TaskId, bytes: f32) {
        let before = std::mem::replace(&mut self.bytes[step as usize], bytes);
        self.alive += f64::from(bytes) - f64::from(before);
    }

    /// Whether to plan the `left` steps anew: memory grows, and the order was made for other sizes.
    pub(crate) fn should_replan(&self, left: usize) -> bool {
        self.is_misestimated
            && self.largest >= MIN_BYTES_TO_REPLAN
            && self.made >= self.threshold * left as f64
            && self.alive > GROWTH * self.least + f64::from(self.unit())
    }

    pub(crate) fn on_plan(&mut self) {
        for group in &mut self.groups {
            group.planned = (group.count > 0).then_some(group.mean);
        }
        (self.least, self.made, self.is_misestimated) = (self.alive, 0.0, false);
        self.threshold *= THRESHOLD_GROWTH;
    }
}
