//! An order of the tasks that keeps few results alive.
//!
//! Finding the best is NP-hard, and each cheap rule has graphs on which it fails. A [`pass`] takes
//! close to linear time, so a few are made under different rules, and the lowest peak wins.

mod pass;
mod polish;
mod rules;

use pass::Pass;
use polish::polish;
use rules::RULES;

use crate::{Cycle, Graph, Id};

/// The tasks, in the order in which one thread should run them.
#[derive(Clone, Debug, Default)]
pub struct Order {
    /// Each task comes after its inputs.
    pub tasks: Vec<Id>,

    /// The most results that wait for a reader at once.
    pub peak: usize,
}

/// What all passes need to know of a graph.
struct Survey<'a> {
    inputs: &'a Graph,
    readers: Graph,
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
        Ok(Self { inputs, readers, finals, weights, drains })
    }
}

impl Graph {
    /// An order that keeps few results alive.
    pub fn order(&self) -> Result<Order, Cycle> {
        let survey = Survey::new(self)?;
        // A task's inputs are alive together in any order.
        let floor = self.ids().map(|task| self.of(task).len()).max().unwrap_or(0);
        let is_a_forest = self.ids().all(|task| survey.readers.of(task).len() <= 1);
        let mut best = Order { peak: usize::MAX, ..Order::default() };
        for rule in RULES {
            // No polish makes up for twice the peak.
            let Some(order) = Pass::new(&survey, rule).run(best.peak.saturating_mul(2)) else {
                continue;
            };
            if is_a_forest || order.peak == floor {
                return Ok(order);
            }
            let polished = polish(&survey, &order);
            best = [best, order, polished]
                .into_iter()
                .min_by_key(|order| order.peak)
                .unwrap_or_default();
        }
        Ok(best)
    }
}
