//! The sizes that an order is planned for, and the peak that it reaches with them.

use super::Survey;
use crate::Id;

pub(crate) struct Sizes {
    /// By task. A large result has about the size 1.
    pub(crate) of: Vec<f32>,
    /// By task, whether its result stays alive to the end.
    pub(crate) kept: Vec<bool>,
    /// The results of the first so many tasks exist already. Those tasks have no inputs.
    pub(crate) given: Id,
}

impl Sizes {
    /// Sizes for a whole graph, of which no result is kept.
    pub(super) fn new(of: Vec<f32>) -> Self {
        Self { kept: vec![false; of.len()], of, given: 0 }
    }

    /// What the last reader of `task` frees.
    pub(super) fn freed(&self, task: Id) -> f32 {
        if self.kept[task as usize] { 0.0 } else { self.of[task as usize] }
    }

    /// What `task` adds to the live results. One that is neither read nor kept adds nothing.
    fn added(&self, survey: &Survey<'_>, task: Id) -> f32 {
        let stays = !survey.readers.of(task).is_empty() || self.kept[task as usize];
        if stays { self.of[task as usize] } else { 0.0 }
    }
}

/// For each of `models`, the most that is alive between two of `tasks`, if one thread runs them.
pub(super) fn peaks<const N: usize>(
    survey: &Survey<'_>,
    models: &[Sizes; N],
    tasks: &[Id],
) -> [f64; N] {
    let (mut unread, mut alive, mut peaks) = (survey.readers.counts(), [0.0; N], [0.0; N]);
    for &task in tasks {
        for &input in survey.inputs.of(task) {
            unread[input as usize] -= 1;
            if unread[input as usize] == 0 {
                (0..N).for_each(|model| alive[model] -= f64::from(models[model].freed(input)));
            }
        }
        for model in 0..N {
            alive[model] += f64::from(models[model].added(survey, task));
            peaks[model] = f64::max(peaks[model], alive[model]);
        }
    }
    peaks
}
