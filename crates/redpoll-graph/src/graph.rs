//! A graph of numbered tasks, and which of them each one reads.

/// A task's number. A graph's tasks count from 0.
pub type Id = u32;

/// Which tasks read which.
#[derive(Clone, Debug)]
pub struct Graph {
    /// Task `i` reads `edges[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
    edges: Vec<Id>,
}

impl Default for Graph {
    fn default() -> Self {
        Self { starts: vec![0], edges: Vec::new() }
    }
}

impl Graph {
    /// Adds the next task. Its `inputs` may repeat, and may be tasks that are added later.
    pub fn push(&mut self, inputs: impl IntoIterator<Item = Id>) {
        let start = self.edges.len();
        self.edges.extend(inputs);
        self.edges[start..].sort_unstable();
        let mut end = start;
        for place in start..self.edges.len() {
            if end == start || self.edges[end - 1] != self.edges[place] {
                self.edges[end] = self.edges[place];
                end += 1;
            }
        }
        self.edges.truncate(end);
        self.starts.push(end);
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
    pub fn ids(&self) -> std::ops::Range<Id> {
        0..self.len() as Id
    }

    /// What `task` reads, in ascending order and without repeats.
    pub fn of(&self, task: Id) -> &[Id] {
        &self.edges[self.starts[task as usize]..self.starts[task as usize + 1]]
    }

    /// The graph with each edge turned round, whose [`Graph::of`] gives a task's readers.
    pub fn reversed(&self) -> Self {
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

    /// The graph of `tasks` alone, each numbered by its place there. They must include their inputs.
    pub fn select(&self, tasks: &[Id]) -> Self {
        let places = self.places(tasks);
        let inputs = |task: &Id| self.of(*task).iter().map(|input| places[*input as usize]);
        tasks.iter().map(inputs).collect()
    }

    /// For each task, its place in `tasks`, or `Id::MAX`.
    pub fn places(&self, tasks: &[Id]) -> Vec<Id> {
        let mut places = vec![Id::MAX; self.len()];
        (0..).zip(tasks).for_each(|(place, task)| places[*task as usize] = place);
        places
    }

    /// For each task, how many it reads.
    pub(crate) fn counts(&self) -> Vec<u32> {
        self.starts.windows(2).map(|ends| (ends[1] - ends[0]) as u32).collect()
    }
}

impl<I: IntoIterator<Item = Id>> FromIterator<I> for Graph {
    fn from_iter<T: IntoIterator<Item = I>>(tasks: T) -> Self {
        let mut graph = Self::default();
        tasks.into_iter().for_each(|inputs| graph.push(inputs));
        graph
    }
}
