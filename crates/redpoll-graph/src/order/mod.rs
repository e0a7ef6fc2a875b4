//! Finds an order of the tasks that keeps few bytes alive.
//!
//! Finding the best is NP-hard, and each cheap heuristic has graphs on which it fails. A
//! [`depth_first`] walk or a [`sweep`] takes close to linear time, so several candidates are made
//! under different [`rules`]. Sizes are never quite known, so each candidate is scored under
//! several *models* of the sizes, and the lowest product of its peaks wins.

mod depth_first;
mod eager;
mod guess;
mod postpone;
mod rules;
mod shape;
mod sizes;
mod sweep;

use depth_first::DepthFirst;
use eager::eager;
pub(crate) use guess::SMALL;
use guess::SizeGuesses;
use postpone::postpone;
use rules::{FOR_GUESSED_SIZES, FOR_MEASURED_SIZES, OrderMethod, OrderRevision, OrderRule};
use shape::GraphShape;
pub(crate) use sizes::SizeModel;
use sizes::peaks;
use sweep::sweep;

use crate::{Cycle, Graph, TaskId, TaskKind};

/// About this many large results are alive under any order. It is added to each peak in a score, so
/// that the ratio of two tiny peaks does not decide between orders.
const UNAVOIDABLE: f64 = 2.0;
/// Any model may be wrong, so an order that holds more under one model must score better by this
/// factor.
const CLEAR_GAIN: f64 = 1.15;
/// An order with no more live results than this is within two results of the best.
const FEW_RESULTS: f64 = 3.0;

/// The tasks, in the order in which one thread should run them.
#[derive(Clone, Debug, Default)]
pub struct TaskOrder {
    /// Each task comes after its inputs.
    pub tasks: Vec<TaskId>,

    /// The most results that wait for a reader at once.
    pub peak: usize,
}

/// The order that `rule` gives, and its revision if the rule has one.
fn candidates(
    shape: &GraphShape<'_>,
    rule: OrderRule,
    models: &[SizeModel],
) -> impl Iterator<Item = Vec<TaskId>> {
    let sizes = &models[rule.model];
    let order = match rule.method {
        OrderMethod::DepthFirst(options) => DepthFirst::new(shape, sizes, options).run(),
        OrderMethod::Sweep { priority, ascending } => sweep(shape, sizes, priority, ascending),
    };
    // The revision is made lazily, since the search may end before it is needed.
    let revised = rule.revision.map(|revision| (revision, order.clone())).into_iter();
    [order].into_iter().chain(revised.map(|(revision, order)| match revision {
        OrderRevision::Eager => eager(shape, &order, sizes.given),
        OrderRevision::Postpone => postpone(shape, sizes, &order),
    }))
}

/// The best of `orders` and its peaks. The earlier wins a tie, and the first with peaks that are
/// `good_enough` ends the search.
fn best<const N: usize>(
    shape: &GraphShape<'_>,
    models: &[SizeModel; N],
    orders: impl Iterator<Item = Vec<TaskId>>,
    good_enough: impl Fn(&[f64; N]) -> bool,
) -> (Vec<TaskId>, [f64; N]) {
    let score = |peaks: &[f64; N]| peaks.iter().map(|peak| peak + UNAVOIDABLE).product::<f64>();
    let mut best = (Vec::new(), [f64::INFINITY; N]);
    for order in orders {
        let peaks = peaks(shape, models, &order);
        let is_worse_somewhere = peaks.iter().zip(&best.1).any(|(new, old)| *new > old + 1.0);
        if score(&peaks) * if is_worse_somewhere { CLEAR_GAIN } else { 1.0 } < score(&best.1) {
            best = (order, peaks);
        }
        if good_enough(&best.1) {
            break;
        }
    }
    best
}

impl Graph {
    /// An order that keeps few bytes alive, as far as the graph's shape tells what is large.
    ///
    /// `kinds` is by task, or empty. Tasks of one kind should have adjacent numbers.
    pub fn order(&self, kinds: &[TaskKind]) -> Result<TaskOrder, Cycle> {
        Ok(self.order_and_guesses(kinds)?.0)
    }

    /// [`Graph::order`], and the high guess of each task's size.
    pub(crate) fn order_and_guesses(
        &self,
        kinds: &[TaskKind],
    ) -> Result<(TaskOrder, Vec<f32>), Cycle> {
        let shape = GraphShape::new(self)?;
        let SizeGuesses { low, high } = SizeGuesses::new(&shape, kinds);
        let models = [high, low, vec![1.0; self.len()]].map(SizeModel::new);
        // A task's inputs are alive together in any order.
        let floor = self.ids().map(|task| self.of(task).len()).max().unwrap_or(0) as f64;
        let is_a_forest = self.ids().all(|task| shape.readers.of(task).len() <= 1);
        let orders = FOR_GUESSED_SIZES.iter().flat_map(|rule| candidates(&shape, *rule, &models));
        let good_enough = |&[high, _, count]: &[f64; 3]| {
            is_a_forest || count <= FEW_RESULTS || count == floor && high <= UNAVOIDABLE
        };
        let (tasks, [.., count]) = best(&shape, &models, orders, good_enough);
        let [high, ..] = models;
        Ok((TaskOrder { tasks, peak: count as usize }, high.of))
    }

    /// An order that is at least as good as `current`, under a high and a low model of the sizes.
    pub(crate) fn reorder(&self, current: Vec<TaskId>, models: &[SizeModel; 2]) -> Vec<TaskId> {
        let shape = GraphShape::new(self).expect("a graph that has an order has no cycle");
        let others = FOR_MEASURED_SIZES.iter().flat_map(|rule| candidates(&shape, *rule, models));
        best(&shape, models, [current].into_iter().chain(others), |_| false).0
    }
}
