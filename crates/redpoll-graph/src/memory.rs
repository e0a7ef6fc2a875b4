//! The bytes that a running graph holds, what its tasks are expected to add, and when a new plan pays.
//!
//! A task's result is expected to be as large as those of its *group* have been on average: the tasks
//! of its kind that have one reader, or those that have several.

use crate::order::SMALL;
use crate::{Graph, Id, Kind};

/// The bytes that are taken for a large result where nobody measures one.
const NOMINAL: f32 = 1024.0;
/// A new plan takes time for each task that is left. So it is made only once the results since the
/// last plan add up to this many bytes for each of those tasks. The number rises with each plan.
const FIRST_PRICE: f64 = 64.0;
const PRICE_RISE: f64 = 1.5;
/// Before a new plan is made, the live bytes must have grown by this factor, plus one large result.
const GROWTH: f64 = 1.1;
/// While no result has this many bytes, the objects themselves take most of the memory. The first
/// plan keeps their count low, so it stays.
const WORTH_A_PLAN: f32 = 1024.0;

#[derive(Clone, Copy, Default)]
struct Group {
    members: u32,
    /// How many of them have been measured, and their mean.
    count: u32,
    mean: f32,
    /// The mean that the order was planned for, if any was known then.
    planned: Option<f32>,
}

pub(crate) struct Memory {
    /// By step. Plain values are in no group.
    group_of: Vec<Option<u32>>,
    groups: Vec<Group>,
    /// By step, as a share of a large result: its size while none of its group has been measured.
    guesses: Vec<f32>,
    /// By step: what a running one is expected to make, and what a finished one has made.
    bytes: Vec<f32>,
    /// The bytes of the results that are alive or being made.
    alive: f64,
    /// The largest result, and the largest of a group with several members.
    largest: f32,
    largest_common: f32,
    /// Since the last plan: the least that was alive, what was made, and whether a size was a surprise.
    least: f64,
    made: f64,
    is_surprised: bool,
    price: f64,
}

impl Memory {
    /// Each argument has an entry for each step. Without `kinds`, all steps are one group.
    pub(crate) fn new(kinds: &[Kind], readers: &Graph, guesses: Vec<f32>) -> Self {
        let group = |step: Id| match kinds.get(step as usize) {
            Some(Kind::Layer(kind) | Kind::Function(kind)) => {
                Some(2 * kind + u32::from(readers.of(step).len() > 1))
            }
            Some(Kind::Data) => None,
            None => Some(0),
        };
        let group_of: Vec<_> = readers.ids().map(group).collect();
        let count = group_of.iter().flatten().max().map_or(0, |last| *last as usize + 1);
        let mut groups = vec![Group::default(); count];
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
            is_surprised: false,
            price: FIRST_PRICE,
        }
    }

    pub(crate) fn alive(&self) -> f64 {
        self.alive
    }

    /// The bytes of a large result. Groups with several members come first, so that a single huge
    /// result, such as an open file that reports the size of its data, can't make chunks look small.
    pub(crate) fn unit(&self) -> f32 {
        [self.largest_common, self.largest]
            .into_iter()
            .find(|bytes| *bytes > 0.0)
            .unwrap_or(NOMINAL)
    }

    /// The bytes of a step that has started.
    pub(crate) fn bytes(&self, step: Id) -> f32 {
        self.bytes[step as usize]
    }

    /// The bytes that `step` will make, by a high and a low estimate.
    ///
    /// The low one takes all that is unknown for small. A plan then tries such a step early, and the
    /// next plan knows its size.
    pub(crate) fn expected(&self, step: Id) -> [f32; 2] {
        match self.group_of[step as usize].map(|group| self.groups[group as usize]) {
            None => [0.0; 2],
            Some(Group { count: 0, .. }) => {
                [self.guesses[step as usize], SMALL].map(|share| share * self.unit())
            }
            Some(Group { mean, .. }) => [mean; 2],
        }
    }

    pub(crate) fn on_start(&mut self, step: Id) {
        self.set(step, self.expected(step)[0]);
    }

    pub(crate) fn on_measure(&mut self, step: Id, bytes: usize) {
        let Some(group) = self.group_of[step as usize] else { return };
        let bytes = bytes as f32;
        self.set(step, bytes);
        self.largest = self.largest.max(bytes);
        self.made += f64::from(bytes);
        let Group { members, count, mean, planned } = &mut self.groups[group as usize];
        if *members > 2 {
            self.largest_common = self.largest_common.max(bytes);
        }
        *count += 1;
        *mean += (bytes - *mean) / *count as f32;
        self.is_surprised |= planned.is_none_or(|old| *mean > 2.0 * old || old > 2.0 * *mean);
    }

    pub(crate) fn on_release(&mut self, step: Id) {
        self.alive -= f64::from(self.bytes(step));
        self.least = self.least.min(self.alive);
    }

    fn set(&mut self, step: Id, bytes: f32) {
        let before = std::mem::replace(&mut self.bytes[step as usize], bytes);
        self.alive += f64::from(bytes) - f64::from(before);
    }

    /// Whether to plan the `left` steps anew: memory grows, and the order was made for other sizes.
    pub(crate) fn wants_a_plan(&self, left: usize) -> bool {
        self.is_surprised
            && self.largest >= WORTH_A_PLAN
            && self.made >= self.price * left as f64
            && self.alive > GROWTH * self.least + f64::from(self.unit())
    }

    pub(crate) fn on_plan(&mut self) {
        for group in &mut self.groups {
            group.planned = (group.count > 0).then_some(group.mean);
        }
        (self.least, self.made, self.is_surprised) = (self.alive, 0.0, false);
        self.price *= PRICE_RISE;
    }
}
