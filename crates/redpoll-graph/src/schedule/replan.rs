//! Orders the steps that have not started anew, for the sizes that have been seen.

use super::{Schedule, Serial, Stage};
use crate::order::Sizes;
use crate::{Graph, Id};

/// The least size, where a large result's is 1. A pass compares sizes by their ratio.
const TINY: f32 = 1e-6;

impl Schedule {
    pub(super) fn replan(&mut self) {
        let is_in = |stage: Stage, step: Id| self.stages[step as usize] == stage;
        let is_waiting = |step: &Id| is_in(Stage::Waiting, *step);
        let mut is_output = vec![false; self.tasks.len()];
        self.outputs.iter().for_each(|step| is_output[*step as usize] = true);

        // What is left of the graph: the live results, and then the waiting steps. Those are in the
        // order of their tasks, since ties are broken by number.
        let is_alive = |step: &Id| !is_waiting(step) && self.uses[*step as usize] > 0;
        let mut steps: Vec<_> = self.inputs.ids().filter(is_alive).collect();
        let given = steps.len();
        steps.extend(self.inputs.ids().filter(is_waiting));
        steps[given..].sort_unstable_by_key(|step| self.tasks[*step as usize]);
        let numbers = self.inputs.places(&steps);
        let number = |step: &Id| numbers[*step as usize];
        let inputs = |step: &Id| if is_waiting(step) { self.inputs.of(*step) } else { &[] };
        let rest: Graph = steps.iter().map(|step| inputs(step).iter().map(number)).collect();

        let memory = &self.memory;
        let models = [0, 1].map(|model| {
            let size = |step: &Id| {
                let bytes = if is_waiting(step) {
                    memory.expected(*step)[model]
                } else {
                    memory.bytes(*step)
                };
                (bytes / memory.unit()).max(TINY)
            };
            let kept = steps.iter().map(|step| is_output[*step as usize]).collect();
            Sizes { of: steps.iter().map(size).collect(), kept, given: given as Id }
        });
        let current =
            (0..given as Id).chain(self.plan.iter().filter(|s| is_waiting(s)).map(number));
        let order = rest.reorder(current.collect(), &models);

        let running = self.plan.iter().copied().filter(|step| is_in(Stage::Running, *step));
        let waiting = order[given..].iter().map(|number| steps[*number as usize]);
        let plan: Vec<_> = running.chain(waiting).collect();
        let is_ready = |step: &Id| is_waiting(step) && self.lacking[*step as usize] == 0;
        let sources = (0..plan.len() as Id).rev().filter(|rank| is_ready(&plan[*rank as usize]));
        let held = steps[..given].iter().filter(|step| is_in(Stage::Finished, **step));
        let alive = held.map(|step| f64::from(memory.bytes(*step))).sum();

        self.serial = Serial { rank: 0, uses: self.uses.clone(), alive, peak: self.serial.peak };
        self.sources = sources.collect();
        self.ready.clear();
        self.ranks = self.inputs.places(&plan);
        self.plan = plan;
        self.plans += 1;
        self.memory.on_plan();
    }
}
