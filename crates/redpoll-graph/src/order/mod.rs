//! An order of the tasks that keeps few bytes alive.
//!
//! Finding the best is NP-hard, and each cheap rule has graphs on which it fails. A [`pass`] or a
//! [`sweep`] takes close to linear time, so a few are made under different [`rules`]. Sizes are
//! never quite known, so each try is judged under several *models* of them, and the lowest product
//! of its peaks wins.

mod eager;
mod guess;
mod pass;
mod polish;
mod rules;
mod sizes;
mod sweep;

use eager::eager;
use guess::Guesses;
pub(crate) use guess::SMALL;
use pass::Pass;
use polish::polish;
use rules::{FOR_GUESSED_SIZES, FOR_MEASURED_SIZES, Method, Revision, Rule};
pub(crate) use sizes::Sizes;
use sizes::peaks;
use sweep::sweep;

use crate::{Cycle, Graph, Id, Kind};

/// About this many large results are alive under any order. It is added to each peak in a score, so
/// that the ratio of two tiny peaks does not decide between orders.
const UNAVOIDABLE: f64 = 2.0;
/// Any model may be wrong, so an order that holds more under one must score better by this factor.
const CLEAR_GAIN: f64 = 1.15;
/// An order with no more live results than this is within two results of the best.
const FEW_RESULTS: f64 = 3.0;

/// The tasks, in the order in which one thread should run them.
#[derive(Clone, Debug, Default)]
pub struct Order {
    /// Each task comes after its inputs.
    pub tasks: Vec<Id>,

    /// The most results that wait for a reader at once.
    pub peak: usize,
}

/// What all tries need to know of a graph.
struct Survey<'a> {
    inputs: &'a Graph,
    readers: Graph,
    /// All tasks, each after its inputs.
    sorted: Vec<Id>,
    /// The tasks that nothing reads.
    finals: Vec<Id>,
    /// How many tasks each one needs, counting a task once for each path to it.
    weights: Vec<f64>,
    /// Whether all that follows from a task needs no other input, so that it leaves nothing behind.
    drains: Vec<bool>,
}

impl<'a> Survey<'a> {
    fn new(inputs: &'a Graph) -> Result<Self, Cycle> {
        let (sorted, readers) = (inputs.toposort()?, inputs.reversed());
        let (mut weights, mut drains) = (vec![0.0; inputs.len()], vec![false; inputs.len()]);
        for &task in &sorted {
            let below = inputs.of(task).iter().map(|input| weights[*input as usize]);
            weights[task as usize] = 1.0 + below.sum::<f64>();
        }
        for &task in sorted.iter().rev() {
            let follows = |reader: &Id| drains[*reader as usize] && inputs.of(*reader).len() == 1;
            drains[task as usize] = readers.of(task).iter().all(follows);
        }
        let finals = inputs.ids().filter(|task| readers.of(*task).is_empty()).collect();
        Ok(Self { inputs, readers, sorted, finals, weights, drains })
    }

    /// The order that `rule` gives, and its revision if the rule has one.
    fn follow(&self, rule: Rule, models: &[Sizes]) -> impl Iterator<Item = Vec<Id>> {
        let sizes = &models[rule.model];
        let order = match rule.method {
            Method::Pass(steering) => Pass::new(self, sizes, steering).run(),
            Method::Sweep { serve, ascending } => sweep(self, sizes, serve, ascending),
        };
        // The search may end before the revision, which is then never made.
        let revised = rule.revision.map(|revision| (revision, order.clone())).into_iter();
        [order].into_iter().chain(revised.map(|(revision, order)| match revision {
            Revision::Eager => eager(self, &order, sizes.given),
            Revision::Polish => polish(self, sizes, &order),
        }))
    }

    /// The best of `orders` and its peaks. The earlier wins a tie, and the first with peaks that are
    /// `good_enough` ends the search.
    fn best<const N: usize>(
        &self,
        models: &[Sizes; N],
        orders: impl Iterator<Item = Vec<Id>>,
        good_enough: impl Fn(&[f64; N]) -> bool,
    ) -> (Vec<Id>, [f64; N]) {
        let score = |peaks: &[f64; N]| peaks.iter().map(|peak| peak + UNAVOIDABLE).product::<f64>();
        let mut best = (Vec::new(), [f64::INFINITY; N]);
        for order in orders {
            let peaks = peaks(self, models, &order);
            let is_a_trade = peaks.iter().zip(&best.1).any(|(new, old)| *new > old + 1.0);
            if score(&peaks) * if is_a_trade { CLEAR_GAIN } else { 1.0 } < score(&best.1) {
                best = (order, peaks);
            }
            if good_enough(&best.1) {
                break;
            }
        }
        best
    }
}

impl Graph {
    /// An order that keeps few bytes alive, as far as the graph's shape tells what is large.
    ///
    /// `kinds` is by task, or empty. Tasks of one kind should have adjacent numbers.
    pub fn order(&self, kinds: &[Kind]) -> Result<Order, Cycle> {
        Ok(self.order_and_guesses(kinds)?.0)
    }

    /// [`Graph::order`], and the high guess of each task's size.
    pub(crate) fn order_and_guesses(&self, kinds: &[Kind]) -> Result<(Order, Vec<f32>), Cycle> {
        let survey = Survey::new(self)?;
        let Guesses { low, high } = Guesses::new(&survey, kinds);
        let models = [high, low, vec![1.0; self.len()]].map(Sizes::new);
        // A task's inputs are alive together in any order.
        let floor = self.ids().map(|task| self.of(task).len()).max().unwrap_or(0) as f64;
        let is_a_forest = self.ids().all(|task| survey.readers.of(task).len() <= 1);
        let orders = FOR_GUESSED_SIZES.iter().flat_map(|rule| survey.follow(*rule, &models));
        let good_enough = |&[high, _, count]: &[f64; 3]| {
            is_a_forest || count <= FEW_RESULTS || count == floor && high <= UNAVOIDABLE
        };
        let (tasks, [.., count]) = survey.best(&models, orders, good_enough);
        let [high, ..] = models;
        Ok((Order { tasks, peak: count as usize }, high.of))
    }

    /// An order that is at least as good as `current`, under a high and a low model of the sizes.
    pub(crate) fn reorder(&self, current: Vec<Id>, models: &[Sizes; 2]) -> Vec<Id> {
        let survey = Survey::new(self).expect("a graph that has an order has no cycle");
        let others = FOR_MEASURED_SIZES.iter().flat_map(|rule| survey.follow(*rule, models));
        survey.best(models, [current].into_iter().chain(others), |_| false).0
    }
}
