//! A graph of numbered tasks, and which of them each one reads.

/// A task's number. A graph's tasks count from 0.
pub type TaskId = u32;

/// Which tasks read which.
#[derive(Clone, Debug)]
pub struct Graph {
    /// Task `i` reads `edges[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
    edges: Vec<TaskId>,
}

impl Default for Graph {
    fn default() -> Self {
        Self { starts: vec![0], edges: Vec::new() }
    }
}

impl Graph {
    /// Adds the next task. Its `inputs` may repeat, and may be tasks that are added later.
    pub fn push(&mut self, inputs: impl IntoIterator<Item = TaskId>) {
        let start = self.edges.len();
        self.edges.extend(inputs);
        self.edges[start..].sort_unstable();
        let mut end = start;
        for index in start..self.edges.len() {
            if end == start || self.edges[end - 1] != self.edges[index] {
                self.edges[end] = self.edges[index];
                end += 1;
            }
        }
        self.edges.truncate(end);
        self.starts.push(end);
    }

    /// Adds tasks without inputs, until there are `len` tasks.
    pub(crate) fn pad(&mut self, len: usize) {
        (self.len()..len).for_each(|_| self.push([]));
    }

    /// How many tasks there are.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Whether there is no task.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All tasks.
    pub fn ids(&self) -> std::ops::Range<TaskId> {
        0..self.len() as TaskId
    }

    /// The inputs of `task`, in ascending order and without repeats.
    pub fn of(&self, task: TaskId) -> &[TaskId] {
        &self.edges[self.starts[task as usize]..self.starts[task as usize + 1]]
    }

    /// The graph with each edge reversed, whose [`Graph::of`] gives a task's readers.
    pub(crate) fn reversed(&self) -> Self {
        let mut starts = vec![0; self.starts.len()];
        self.edges.iter().for_each(|input| starts[*input as usize] += 1);
        (1..starts.len()).for_each(|task| starts[task] += starts[task - 1]);
        let mut edges = vec![0; self.edges.len()];
        for task in self.ids().rev() {
            for input in self.of(task) {
                starts[*input as usize] -= 1;
                edges[starts[*input as usize]] = task;
            }
        }
        Self { starts, edges }
    }

    /// The graph of `tasks` alone, each numbered by its index in `tasks`. The inputs of each task
    /// must be in `tasks` too.
    pub(crate) fn select(&self, tasks: &[TaskId]) -> Self {
        let indices = self.indices(tasks);
        let inputs = |task: &TaskId| self.of(*task).iter().map(|input| indices[*input as usize]);
        tasks.iter().map(inputs).collect()
    }

    /// For each task, its index in `tasks`, or `TaskId::MAX`.
    pub fn indices(&self, tasks: &[TaskId]) -> Vec<TaskId> {
        let mut indices = vec![TaskId::MAX; self.len()];
        (0..).zip(tasks).for_each(|(index, task)| indices[*task as usize] = index);
        indices
    }

    /// The indices in `order`, which lists all tasks, of the tasks that nothing reads.
    pub fn final_indices(&self, order: &[TaskId]) -> Vec<usize> {
        let mut is_final = vec![true; self.len()];
        self.edges.iter().for_each(|input| is_final[*input as usize] = false);
        (0..order.len()).filter(|index| is_final[order[*index] as usize]).collect()
    }

    /// For each task, the number of its inputs.
    pub(crate) fn counts(&self) -> Vec<u32> {
        self.starts.windows(2).map(|ends| (ends[1] - ends[0]) as u32).collect()
    }
}

impl<I: IntoIterator<Item = TaskId>> FromIterator<I> for Graph {
    fn from_iter<T: IntoIterator<Item = I>>(tasks: T) -> Self {
        let mut graph = Self::default();
        tasks.into_iter().for_each(|inputs| graph.push(inputs));
        graph
    }
}
