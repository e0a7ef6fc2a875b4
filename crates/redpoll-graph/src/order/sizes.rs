//! A model of the sizes of results, and the peak that an order reaches under it.

use super::shape::GraphShape;
use crate::TaskId;

pub(crate) struct SizeModel {
    /// By task. A large result has about the size 1.
    pub(crate) of: Vec<f32>,
    /// By task, whether its result stays alive to the end.
    pub(crate) kept: Vec<bool>,
    /// The tasks below this number have no inputs, and their results exist already.
    pub(crate) given: TaskId,
}

impl SizeModel {
    /// Sizes for a whole graph, of which no result is kept.
    pub(super) fn new(of: Vec<f32>) -> Self {
        Self { kept: vec![false; of.len()], of, given: 0 }
    }

    /// What the last reader of `task` frees.
    pub(super) fn freed(&self, task: TaskId) -> f32 {
        if self.kept[task as usize] { 0.0 } else { self.of[task as usize] }
    }

    /// What `task` adds to the live results. One that is neither read nor kept adds nothing.
    fn added(&self, shape: &GraphShape<'_>, task: TaskId) -> f32 {
        let stays = !shape.readers.of(task).is_empty() || self.kept[task as usize];
        if stays { self.of[task as usize] } else { 0.0 }
    }
}

/// For each of `models`, the most that is alive between two of `tasks`, if one thread runs them.
pub(super) fn peaks<const N: usize>(
    shape: &GraphShape<'_>,
    models: &[SizeModel; N],
    tasks: &[TaskId],
) -> [f64; N] {
    let (mut unread, mut alive, mut peaks) = (shape.readers.counts(), [0.0; N], [0.0; N]);
    for &task in tasks {
        for &input in shape.inputs.of(task) {
            unread[input as usize] -= 1;
            if unread[input as usize] == 0 {
                (0..N).for_each(|model| alive[model] -= f64::from(models[model].freed(input)));
            }
        }
        for model in 0..N {
            alive[model] += f64::from(models[model].added(shape, task));
            peaks[model] = f64::max(peaks[model], alive[model]);
        }
    }
    peaks
}
