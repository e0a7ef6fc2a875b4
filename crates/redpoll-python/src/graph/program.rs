//! Tasks as flat programs for a stack. Running one looks up no key, and never recurses.

use hashbrown::HashMap;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PySet, PyTuple};
use redpoll_graph::{Graph, Schedule, TaskId, TaskKind};

use super::form::{Dask, Form, Reader, Walk, dependencies};
use super::keys::{Keys, Object, absent};

/// Each leaves one object on the stack, in place of as many as it says.
enum Op {
    Push(Py<PyAny>),
    Input(TaskId),
    /// The first is the function.
    Call(u32),
    /// The first is the function, and the last a dict of keyword arguments.
    CallWithKeywords(u32),
    List(u32),
    /// Keys and values in turn.
    Dict(u32),
    /// A container of the same type as this one.
    Like(u32, Py<PyAny>),
}

/// The programs of a graph's tasks.
pub(super) struct Programs {
    ops: Vec<Op>,
    /// Task `i` is `ops[starts[i]..starts[i + 1]]`.
    starts: Vec<usize>,
}

impl Programs {
    fn of(&self, task: TaskId) -> &[Op] {
        &self.ops[self.starts[task as usize]..self.starts[task as usize + 1]]
    }

    /// Whether `task` is a plain value, or was given in place of a task.
    pub(super) fn is_data(&self, task: TaskId) -> bool {
        let works = |op: &Op| matches!(op, Op::Input(_) | Op::Call(_) | Op::CallWithKeywords(_));
        task as usize + 1 >= self.starts.len() || !self.of(task).iter().any(works)
    }

    /// Runs `task`. Its functions are called through `caller`, if there is one, as its first argument.
    pub(super) fn run<'py>(
        &self,
        py: Python<'py>,
        task: TaskId,
        input: impl Fn(TaskId) -> Object<'py>,
        caller: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let mut stack: Vec<Object<'py>> = Vec::with_capacity(8);
        for op in self.of(task) {
            let start = |count: &u32| stack.len() - *count as usize;
            let result = match op {
                Op::Push(object) => object.bind(py).clone(),
                Op::Input(task) => input(*task),
                Op::List(count) => PyList::new(py, stack.drain(start(count)..))?.into_any(),
                Op::Dict(count) => {
                    let (dict, mut parts) = (PyDict::new(py), stack.drain(start(count)..));
                    while let Some((key, value)) = parts.next().zip(parts.next()) {
                        dict.set_item(key, value)?;
                    }
                    dict.into_any()
                }
                Op::Like(count, original) => {
                    let class = original.bind(py).get_type().into_any();
                    let make = class.getattr_opt(intern!(py, "_make"))?.unwrap_or(class);
                    make.call1((PyTuple::new(py, stack.drain(start(count)..))?,))?
                }
                Op::Call(count) | Op::CallWithKeywords(count) => {
                    let mut parts = stack.drain(start(count)..);
                    let keywords = if let Op::Call(_) = op { None } else { parts.next_back() };
                    let keywords = keywords.map(Bound::cast_into::<PyDict>).transpose()?;
                    let function = caller.cloned().or_else(|| parts.next());
                    let function = function.expect("a call has a function");
                    function.call(PyTuple::new(py, parts)?, keywords.as_ref())?
                }
            };
            stack.push(result);
        }
        Ok(stack.swap_remove(0))
    }
}

/// A graph that is ready to be scheduled. Keys beyond its values are given from outside.
pub(super) struct Compiled<'py> {
    pub(super) programs: Programs,
    graph: Graph,
    /// For each task that reads a key which nobody has, that key.
    missing: HashMap<TaskId, Object<'py>>,
}

enum Item<'py> {
    /// An object where bare keys, lists and tuples count, and whether it is a function's argument.
    Loose(Object<'py>, bool),
    /// An object where only Dask's own count.
    Strict(Object<'py>),
    /// The result of the task under this key.
    Result(Object<'py>),
    Emit(Op),
}

impl<'py> Compiled<'py> {
    pub(super) fn new(py: Python<'py>, keys: &Keys<'py>, values: &[Object<'py>]) -> PyResult<Self> {
        let (reader, mut walk) = (Reader::new(py, keys)?, Walk::new());
        let mut programs = Programs { ops: Vec::new(), starts: vec![0] };
        let (mut graph, mut missing) = (Graph::default(), HashMap::new());
        for (task, value) in (0..).zip(values) {
            let ops = &mut programs.ops;
            walk.then(Item::Loose(value.clone(), false));
            while let Some(item) = walk.next(py)? {
                let op = match item {
                    Item::Loose(object, is_argument) => {
                        expand(&object, reader.form(&object)?, is_argument, &mut walk)?
                    }
                    Item::Strict(object) => {
                        expand(&object, reader.strictly(&object)?, false, &mut walk)?
                    }
                    Item::Result(key) => {
                        Some(keys.find(&key)?.map(Op::Input).unwrap_or_else(|| {
                            missing.entry(task).or_insert(key);
                            Op::Push(py.None())
                        }))
                    }
                    Item::Emit(op) => Some(unless_constant(py, op, ops)),
                };
                ops.extend(op);
            }
            programs.starts.push(ops.len());
            let input = |op: &Op| if let Op::Input(input) = op { Some(*input) } else { None };
            graph.push(programs.of(task).iter().filter_map(input));
        }
        (values.len()..keys.len()).for_each(|_| graph.push([]));
        Ok(Self { programs, graph, missing })
    }

    /// Plans the way to `outputs`, and fails if something on it is missing.
    pub(super) fn schedule(&self, keys: &Keys<'py>, outputs: &[Object<'py>]) -> PyResult<Schedule> {
        let kind = |task: TaskId| match keys.kinds.get(task as usize) {
            _ if self.programs.is_data(task) => TaskKind::Data,
            kind => kind.copied().unwrap_or(TaskKind::Function(0)),
        };
        let kinds: Vec<_> = self.graph.ids().map(kind).collect();
        let schedule =
            Schedule::new(&self.graph, &keys.require(outputs)?, &kinds).map_err(|cycle| {
                // A key that only stands for itself has no value.
                match (&cycle.0[..], self.programs.of(cycle.0[0])) {
                    (&[task, _], [Op::Input(_)])
                        if outputs.iter().any(|key| key.eq(keys.get(task)).unwrap_or(false)) =>
                    {
                        absent(keys.get(task))
                    }
                    _ => keys.name(cycle),
                }
            })?;
        let mut tasks = schedule.tasks().iter().filter(|_| !self.missing.is_empty());
        match tasks.find_map(|task| self.missing.get_key_value(task)) {
            Some((task, key)) => Err(PyValueError::new_err(format!(
                "Missing dependency {key:?}: the task {:?} reads it, and it is not in the graph",
                keys.get(*task)
            ))),
            None => Ok(schedule),
        }
    }
}

/// A tuple of plain values need not be made anew. A set is, since a task may change it.
fn unless_constant(py: Python<'_>, op: Op, ops: &mut Vec<Op>) -> Op {
    let Op::Like(count, original) = op else { return op };
    let start = ops.len() - count as usize;
    if original.bind(py).is_exact_instance_of::<PySet>()
        || !ops[start..].iter().all(|op| matches!(op, Op::Push(_)))
    {
        return Op::Like(count, original);
    }
    ops.truncate(start);
    Op::Push(original)
}

/// Gives the one op that `object` is, or puts its parts on `walk`.
fn expand<'py>(
    object: &Object<'py>,
    form: Form<'_, 'py>,
    is_argument: bool,
    walk: &mut Walk<Item<'py>>,
) -> PyResult<Option<Op>> {
    let loose = |part| Item::Loose(part, false);
    match form {
        Form::Key(task) => return Ok(Some(Op::Input(task))),
        Form::Reference(key) => walk.then(Item::Result(key)),
        Form::Node(dask) => return expand_node(object, dask, walk),
        Form::Call(call) => {
            walk.then(Item::Emit(Op::Call(call.len() as u32)));
            walk.enter(object, call.iter().skip(1).map(|part| Item::Loose(part, true)))?;
            return Ok(Some(Op::Push(call.get_item(0)?.unbind())));
        }
        Form::List(list) => {
            walk.then(Item::Emit(Op::List(list.len() as u32)));
            walk.enter(object, list.iter().map(loose))?;
        }
        Form::Dict(dict) if is_argument => {
            walk.then(Item::Emit(Op::Dict(2 * dict.len() as u32)));
            walk.enter(object, dict.iter().flat_map(<[_; 2]>::from).map(Item::Strict))?;
        }
        Form::Container => {
            let parts = object.try_iter()?.collect::<PyResult<Vec<_>>>()?;
            walk.then(Item::Emit(Op::Like(parts.len() as u32, object.clone().unbind())));
            walk.enter(object, parts.into_iter().map(loose))?;
        }
        Form::Dict(_) | Form::Literal => return Ok(Some(Op::Push(object.clone().unbind()))),
    }
    Ok(None)
}

fn expand_node<'py>(
    node: &Object<'py>,
    dask: &Dask,
    walk: &mut Walk<Item<'py>>,
) -> PyResult<Option<Op>> {
    static SUBGRAPH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, class) = (node.py(), node.get_type());
    let push = |object: Object<'py>| Item::Emit(Op::Push(object.unbind()));
    if dask.is_task(node) {
        let mut function = node.getattr(intern!(py, "func"))?;
        if function.is(&dask.subgraph) {
            // Dask's own would order the inner graph in Python, which costs more than its tasks.
            function = SUBGRAPH.import(py, "redpoll._native", "evaluate_subgraph")?.clone();
        }
        let arguments = node.getattr(intern!(py, "args"))?;
        let arguments = match arguments.cast_into::<PyTuple>() {
            Ok(tuple) => tuple,
            Err(other) => other.into_inner().cast_into::<PyList>()?.to_tuple(),
        };
        let keywords = node.getattr(intern!(py, "kwargs"))?.cast_into::<PyDict>()?;
        let count = arguments.len() as u32 + 1;
        if keywords.is_empty() {
            walk.then(Item::Emit(Op::Call(count)));
            walk.enter(node, arguments.iter().map(Item::Strict))?;
        } else {
            walk.then(Item::Emit(Op::CallWithKeywords(count + 1)));
            walk.then(Item::Emit(Op::Dict(2 * keywords.len() as u32)));
            let keywords = keywords.iter().flat_map(|(name, x)| [push(name), Item::Strict(x)]);
            walk.enter(node, arguments.iter().map(Item::Strict).chain(keywords))?;
        }
        Ok(Some(Op::Push(function.unbind())))
    } else if class.is(&dask.data) {
        Ok(Some(Op::Push(node.getattr(intern!(py, "value"))?.unbind())))
    } else if class.is(&dask.alias) {
        walk.then(Item::Result(node.getattr(intern!(py, "target"))?));
        Ok(None)
    } else {
        // A class that we don't know is called with its inputs, as Dask would.
        let keys = dependencies(node)?.collect::<PyResult<Vec<_>>>()?;
        walk.then(Item::Emit(Op::Call(2)));
        walk.then(Item::Emit(Op::Dict(2 * keys.len() as u32)));
        walk.enter(node, keys.into_iter().flat_map(|key| [push(key.clone()), Item::Result(key)]))?;
        Ok(Some(Op::Push(node.clone().unbind())))
    }
}
