//! Decides which tasks to merge into their only reader.
//!
//! The rule and its limits are those that Dask documents for `fuse`, since users have tuned them.

use hashbrown::HashSet;

use crate::{Cycle, Graph, TaskId};

/// How much parallelism a merge may cost. The tasks that are merged into one form a tree.
#[derive(Clone, Copy, Debug)]
pub struct FuseLimits {
    /// The most tasks for each level of the tree, on average.
    pub ave_width: f64,
    /// The most leaves.
    pub max_width: f64,
    /// The most levels.
    pub max_height: f64,
    /// From this many levels on, nothing is merged into a task that adds an input from outside.
    pub max_depth_new_edges: f64,
}

/// What is known of a tree of tasks that may be merged.
#[derive(Default)]
struct MergeTree {
    height: f64,
    width: f64,
    tasks: f64,
    /// How many tasks outside could run in parallel with the tree. They count towards its width.
    parallel: f64,
    /// The tasks outside that the tree reads, directly or through tasks that were not merged.
    outside: HashSet<TaskId>,
}

impl MergeTree {
    /// Adds up the trees of one task's inputs, and counts those that have only one level.
    fn combine(trees: impl Iterator<Item = Self>) -> (Self, f64) {
        let (mut combined, mut flat, mut count, mut most_outside) = (Self::default(), 0.0, 0, 0);
        for mut tree in trees {
            count += 1;
            flat += f64::from(tree.height == 1.0);
            most_outside = most_outside.max(tree.outside.len());
            combined.height = combined.height.max(tree.height);
            combined.width += tree.width;
            combined.tasks += tree.tasks;
            combined.parallel += tree.parallel;
            if tree.outside.len() > combined.outside.len() {
                std::mem::swap(&mut tree.outside, &mut combined.outside);
            }
            combined.outside.extend(tree.outside);
        }
        combined.parallel += (combined.outside.len() - most_outside).min(count - 1) as f64;
        if !combined.outside.is_empty() {
            combined.parallel = combined.parallel.min(combined.outside.len() as f64 - 1.0);
        }
        (combined, flat)
    }
}

impl Graph {
    /// For each task, whether it becomes part of its reader. `movable` says which tasks may; each
    /// such task has exactly one reader.
    pub(crate) fn fuse(&self, movable: &[bool], limits: FuseLimits) -> Result<Vec<bool>, Cycle> {
        let mut merged = vec![false; self.len()];
        let mut trees = hashbrown::HashMap::new();
        for task in self.toposort()? {
            let inputs = |wanted| {
                self.of(task)
                    .iter()
                    .copied()
                    .filter(move |input| movable[*input as usize] == wanted)
            };
            let (count, stays) = (inputs(true).count(), !movable[task as usize]);
            if count == 0 {
                if !stays {
                    let outside = inputs(false).collect();
                    let leaf =
                        MergeTree { height: 1.0, width: 1.0, tasks: 1.0, parallel: 0.0, outside };
                    trees.insert(task, leaf);
                }
                continue;
            }
            let (mut tree, flat) =
                MergeTree::combine(inputs(true).filter_map(|input| trees.remove(&input)));
            let before = tree.outside.len();
            tree.outside.extend(inputs(false));
            let reads_more = tree.outside.len() > before;
            tree.parallel += f64::from(reads_more);

            let is_narrow = flat <= limits.ave_width
                && tree.width <= limits.max_width
                && tree.height <= limits.max_height;
            if (tree.tasks + tree.parallel) / tree.height <= limits.ave_width
                && (!reads_more || tree.height < limits.max_depth_new_edges)
                && (count == 1 || is_narrow)
            {
                inputs(true).for_each(|input| merged[input as usize] = true);
                // One more link of a plain chain is no new level.
                let level = f64::from(count > 1 || reads_more);
                (tree.height, tree.tasks) = (tree.height + level, tree.tasks + level);
            } else {
                (tree.height, tree.tasks) = (1.0, 1.0);
                tree.parallel = tree.parallel.min((limits.ave_width - 1.0).trunc());
                if count > 1 {
                    tree.width = tree.width.min(limits.max_width);
                }
            }
            if !stays {
                trees.insert(task, tree);
            }
        }
        Ok(merged)
    }
}
