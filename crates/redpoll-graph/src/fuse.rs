//! Which tasks to merge into their one reader. The rule and its limits are those that Dask documents
//! for `fuse`, since users have tuned them.

use hashbrown::HashSet;

use crate::{Cycle, Graph, Id};

/// How much parallelism a merge may cost. The tasks that one task takes in form a tree.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most tasks for each level of the tree, on average.
    pub ave_width: f64,
    /// The most leaves.
    pub max_width: f64,
    /// The most levels.
    pub max_height: f64,
    /// From this many levels on, a task that reads something new takes nothing in.
    pub max_depth_new_edges: f64,
}

/// What is known of a tree of tasks that may be merged.
#[derive(Default)]
struct Tree {
    height: f64,
    width: f64,
    tasks: f64,
    /// How many tasks outside could run beside it, and count as its own.
    beside: f64,
    /// The tasks outside that it reads, itself or through tasks that stayed apart.
    outside: HashSet<Id>,
}

impl Tree {
    /// The trees side by side, with how many of them have only one level.
    fn row(trees: impl Iterator<Item = Self>) -> (Self, f64) {
        let (mut row, mut flat, mut count, mut most_outside) = (Self::default(), 0.0, 0, 0);
        for mut tree in trees {
            count += 1;
            flat += f64::from(tree.height == 1.0);
            most_outside = most_outside.max(tree.outside.len());
            row.height = row.height.max(tree.height);
            row.width += tree.width;
            row.tasks += tree.tasks;
            row.beside += tree.beside;
            if tree.outside.len() > row.outside.len() {
                std::mem::swap(&mut tree.outside, &mut row.outside);
            }
            row.outside.extend(tree.outside);
        }
        row.beside += (row.outside.len() - most_outside).min(count - 1) as f64;
        if !row.outside.is_empty() {
            row.beside = row.beside.min(row.outside.len() as f64 - 1.0);
        }
        (row, flat)
    }
}

impl Graph {
    /// For each task, whether it becomes part of its reader. `movable` says which may: each of those
    /// has exactly one reader.
    pub fn fuse(&self, movable: &[bool], limits: Limits) -> Result<Vec<bool>, Cycle> {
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
                    let leaf = Tree { height: 1.0, width: 1.0, tasks: 1.0, beside: 0.0, outside };
                    trees.insert(task, leaf);
                }
                continue;
            }
            let (mut tree, flat) = Tree::row(inputs(true).filter_map(|input| trees.remove(&input)));
            let before = tree.outside.len();
            tree.outside.extend(inputs(false));
            let reads_more = tree.outside.len() > before;
            tree.beside += f64::from(reads_more);

            let is_narrow = flat <= limits.ave_width
                && tree.width <= limits.max_width
                && tree.height <= limits.max_height;
            if (tree.tasks + tree.beside) / tree.height <= limits.ave_width
                && (!reads_more || tree.height < limits.max_depth_new_edges)
                && (count == 1 || is_narrow)
            {
                inputs(true).for_each(|input| merged[input as usize] = true);
                // One more link of a plain chain is no new level.
                let level = f64::from(count > 1 || reads_more);
                (tree.height, tree.tasks) = (tree.height + level, tree.tasks + level);
            } else {
                (tree.height, tree.tasks) = (1.0, 1.0);
                tree.beside = tree.beside.min((limits.ave_width - 1.0).trunc());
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
