//! A graph of closures under keys, for Rust's users.

use std::any::Any;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::{Builder, Scope};
use std::time::Duration;

use indexmap::IndexMap;

use crate::{Cycle, Execution, ExecutionThread, Graph, Schedule, TaskId, input_of};

type TaskError = Box<dyn std::error::Error + Send + Sync>;
type TaskFn<'a, T> = Box<dyn Fn(&[&T]) -> Result<T, TaskError> + Send + Sync + 'a>;

/// Why a [`TaskGraph`] gave no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error<K: Debug> {
    /// An output is not in the graph.
    #[error("the graph has no task {0:?}")]
    MissingOutput(K),
    /// A task reads one that is not in the graph.
    #[error("task {task:?} reads {input:?}, which is not in the graph")]
    #[non_exhaustive]
    MissingInput {
        /// The reader.
        task: K,
        /// What it reads.
        input: K,
    },
    /// Each of these tasks reads the next. The last is the first again.
    #[error("the graph has a cycle: {0:?}")]
    Cycle(Vec<K>),
    /// A task failed.
    #[error("task {task:?} failed: {cause}")]
    #[non_exhaustive]
    Failed {
        /// Its key.
        task: K,
        /// What it returned.
        cause: TaskError,
    },
}

/// Closures under keys of type `K`. Each makes a `T` from the results of others.
pub struct TaskGraph<'a, K, T> {
    tasks: IndexMap<K, (Vec<K>, TaskFn<'a, T>)>,
}

impl<K, T> Default for TaskGraph<'_, K, T> {
    fn default() -> Self {
        Self { tasks: IndexMap::new() }
    }
}

impl<'a, K: Clone + Debug + Eq + Hash, T: Send + Sync> TaskGraph<'a, K, T> {
    /// A graph without tasks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a task, or replaces the one under `key`. It gets the results of `inputs`, in that
    /// order.
    pub fn add(
        &mut self,
        key: K,
        inputs: impl IntoIterator<Item = K>,
        task: impl Fn(&[&T]) -> Result<T, TaskError> + Send + Sync + 'a,
    ) -> &mut Self {
        self.tasks.insert(key, (inputs.into_iter().collect(), Box::new(task)));
        self
    }

    /// The keys, each after its inputs.
    pub fn toposort(&self) -> Result<Vec<K>, Error<K>> {
        self.sorted_by(Graph::toposort)
    }

    /// The keys, each after its inputs, in an order that keeps little alive. A result that is
    /// loaded, or that several tasks read, is taken to be larger than the others.
    pub fn order(&self) -> Result<Vec<K>, Error<K>> {
        self.sorted_by(|graph| Ok(graph.order(&[])?.tasks))
    }

    /// Removes the tasks that `outputs` don't need.
    pub fn cull(&mut self, outputs: &[K]) -> Result<(), Error<K>> {
        let graph: Graph = self.inputs().into_iter().collect();
        let mut indices = graph.indices(&graph.cull(&self.ids(outputs)?)).into_iter();
        self.tasks.retain(|_, _| indices.next() != Some(TaskId::MAX));
        Ok(())
    }

    /// Runs what `outputs` need on up to `threads` threads, this one among them. Each other result
    /// is dropped after its last use. After a failure or a panic, no further task starts.
    pub fn run(&self, outputs: &[K], threads: usize) -> Result<Vec<Arc<T>>, Error<K>> {
        let inputs = self.inputs();
        let graph: Graph = inputs.iter().map(|inputs| inputs.iter().copied()).collect();
        let schedule =
            Schedule::new(&graph, &self.ids(outputs)?, &[]).map_err(|cycle| self.cycle(cycle))?;
        self.check_inputs(&inputs, schedule.tasks())?;
        let functions = self.tasks.values().map(|(_, function)| function);
        let tasks: Vec<_> = inputs.into_iter().zip(functions).collect();
        let execution = Execution::new(schedule, threads, Duration::ZERO);
        std::thread::scope(|scope| {
            ScopedThread { tasks: &tasks, execution: &execution, scope }.work()
        });
        match execution.end(Arc::clone).expect("threads leave only when the execution is over") {
            Ok(results) => Ok(results),
            Err(TaskAbort::Failed(task, cause)) => {
                Err(Error::Failed { task: self.key(task), cause })
            }
            Err(TaskAbort::Panicked(panic)) => resume_unwind(panic),
        }
    }

    fn key(&self, task: TaskId) -> K {
        self.tasks.keys()[task as usize].clone()
    }

    fn id(&self, key: &K) -> Option<TaskId> {
        self.tasks.get_index_of(key).map(|index| index as TaskId)
    }

    fn ids(&self, outputs: &[K]) -> Result<Vec<TaskId>, Error<K>> {
        let id = |key| self.id(key).ok_or_else(|| Error::MissingOutput(key.clone()));
        outputs.iter().map(id).collect()
    }

    /// Each task's inputs, without those that are missing.
    fn inputs(&self) -> Vec<Vec<TaskId>> {
        let ids = |keys: &[K]| keys.iter().filter_map(|key| self.id(key)).collect();
        self.tasks.values().map(|(keys, _)| ids(keys)).collect()
    }

    fn check_inputs(&self, found: &[Vec<TaskId>], tasks: &[TaskId]) -> Result<(), Error<K>> {
        for &task in tasks {
            let keys = &self.tasks[task as usize].0;
            if keys.len() > found[task as usize].len()
                && let Some(input) = keys.iter().find(|key| self.id(key).is_none())
            {
                return Err(Error::MissingInput { task: self.key(task), input: input.clone() });
            }
        }
        Ok(())
    }

    fn cycle(&self, cycle: Cycle) -> Error<K> {
        Error::Cycle(cycle.0.into_iter().map(|task| self.key(task)).collect())
    }

    fn sorted_by(
        &self,
        sort: fn(&Graph) -> Result<Vec<TaskId>, Cycle>,
    ) -> Result<Vec<K>, Error<K>> {
        let inputs = self.inputs();
        let graph = inputs.iter().map(|inputs| inputs.iter().copied()).collect();
        let sorted = sort(&graph).map_err(|cycle| self.cycle(cycle))?;
        self.check_inputs(&inputs, &sorted)?;
        Ok(sorted.into_iter().map(|task| self.key(task)).collect())
    }
}

enum TaskAbort {
    Failed(TaskId, TaskError),
    Panicked(Box<dyn Any + Send>),
}

struct ScopedThread<'scope, 'env, 'a, T> {
    tasks: &'env [(Vec<TaskId>, &'env TaskFn<'a, T>)],
    execution: &'env Execution<Arc<T>, TaskAbort>,
    scope: &'scope Scope<'scope, 'env>,
}

impl<T: Send + Sync> ScopedThread<'_, '_, '_, T> {
    fn work(mut self) {
        // A result's `drop` may panic too, and the other threads must not wait for this one then.
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.execution.work(&mut self))) {
            self.execution.end(Arc::clone);
            resume_unwind(panic);
        }
    }
}

impl<T: Send + Sync> ExecutionThread<Arc<T>> for ScopedThread<'_, '_, '_, T> {
    type Error = TaskAbort;

    fn share(&self, value: &Arc<T>) -> Arc<T> {
        value.clone()
    }

    fn run(&mut self, task: TaskId, results: &[(TaskId, Arc<T>)]) -> Result<Arc<T>, TaskAbort> {
        let (inputs, function) = &self.tasks[task as usize];
        let result = |input: &TaskId| &**input_of(results, *input);
        let arguments: Vec<_> = inputs.iter().map(result).collect();
        let result = catch_unwind(AssertUnwindSafe(|| function(&arguments)));
        result
            .map_err(TaskAbort::Panicked)?
            .map(Arc::new)
            .map_err(|cause| TaskAbort::Failed(task, cause))
    }

    fn spawn(&mut self) -> Result<(), TaskAbort> {
        let another = Self { ..*self };
        // The thread that called `run` works too, so all tasks run even if no other thread starts.
        let _ = Builder::new().spawn_scoped(self.scope, move || another.work());
        Ok(())
    }
}
