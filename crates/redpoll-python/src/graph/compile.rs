//! Converts a graph's Python values to programs.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PySet, PyTuple};
use redpoll_graph::Instruction::{
    self, Call, CallWithKeywords, Constant, Container, Dict, Input, List,
};
use redpoll_graph::{
    CompiledGraph, Cycle, ExprForm, ExprReader, ExprStack, Programs, Schedule, ScheduleError,
};

use super::keys::{Keys, Object, key_error};
use super::reader::ObjectReader;

enum CompileStep<'py> {
    /// An object in an old-style task, where bare keys, lists and tuples count, and whether the
    /// object is a function's argument.
    Legacy(Object<'py>, bool),
    /// An object where only Dask's own classes count.
    Strict(Object<'py>),
    /// The result of the task under this key.
    Reference(Object<'py>),
    Emit(Instruction<Py<PyAny>>),
}

/// The programs of `values`, and a schedule for `outputs`. Fails if something that they need is
/// missing.
pub(super) fn compile_and_schedule<'py>(
    py: Python<'py>,
    keys: &Keys<'py>,
    values: &[Object<'py>],
    outputs: &[Object<'py>],
) -> PyResult<(Programs<Py<PyAny>>, Schedule)> {
    let compiled = compile(py, keys, values)?;
    let schedule = compiled.schedule(&keys.require(outputs)?, &keys.kinds);
    let is_output = |task| outputs.iter().any(|key| key.eq(keys.get(task)).unwrap_or(false));
    let schedule = schedule.map_err(|error| match error {
        ScheduleError::Cycle(cycle) => keys.cycle_error(cycle),
        ScheduleError::SelfAlias(task) if is_output(task) => key_error(keys.get(task)),
        ScheduleError::SelfAlias(task) => keys.cycle_error(Cycle(vec![task, task])),
        ScheduleError::MissingInput(task, key) => PyValueError::new_err(format!(
            "Missing dependency {:?}: the task {:?} reads it, and it is not in the graph",
            key.bind(py),
            keys.get(task)
        )),
    })?;
    Ok((compiled.into_programs(), schedule))
}

/// Keys that are numbered beyond `values` get no program: the caller has their results.
pub(super) fn compile<'py>(
    py: Python<'py>,
    keys: &Keys<'py>,
    values: &[Object<'py>],
) -> PyResult<CompiledGraph<Py<PyAny>>> {
    let (reader, stack) = (ObjectReader::new(py, keys)?, ExprStack::default());
    let mut compiler = TaskCompiler { reader, stack, compiled: CompiledGraph::default() };
    values.iter().try_for_each(|value| compiler.task(value))?;
    compiler.compiled.end_graph(keys.len());
    Ok(compiler.compiled)
}

struct TaskCompiler<'a, 'py> {
    reader: ObjectReader<'a, 'py>,
    stack: ExprStack<CompileStep<'py>>,
    compiled: CompiledGraph<Py<PyAny>>,
}

impl<'py> TaskCompiler<'_, 'py> {
    fn task(&mut self, value: &Object<'py>) -> PyResult<()> {
        let py = value.py();
        self.stack.push(CompileStep::Legacy(value.clone(), false));
        while let Some(step) = self.stack.pop(&self.reader)? {
            match step {
                CompileStep::Legacy(object, is_argument) => {
                    self.expand(self.reader.form(&object)?, object, is_argument)?
                }
                CompileStep::Strict(object) => {
                    self.expand(self.reader.strict_form(&object)?, object, false)?
                }
                CompileStep::Reference(key) => match self.reader.find(&key)? {
                    Some(task) => self.compiled.emit(Input(task)),
                    None => self.compiled.emit_missing(key.unbind(), py.None()),
                },
                // A set is never reused, since a task may change it.
                CompileStep::Emit(Container(count, original))
                    if !original.bind(py).is_exact_instance_of::<PySet>() =>
                {
                    self.compiled.emit_or_reuse(count, original)
                }
                CompileStep::Emit(instruction) => self.compiled.emit(instruction),
            }
        }
        self.compiled.end_task();
        Ok(())
    }

    /// Emits what comes first in the program of `object`, and puts the rest on the stack.
    fn expand(
        &mut self,
        form: ExprForm<Object<'py>>,
        object: Object<'py>,
        is_argument: bool,
    ) -> PyResult<()> {
        let Self { reader, stack, compiled } = self;
        let legacy = |item| CompileStep::Legacy(item, false);
        match form {
            ExprForm::Key(task) => compiled.emit(Input(task)),
            ExprForm::Reference(key) => stack.push(CompileStep::Reference(key)),
            ExprForm::Node => self.expand_node(&object)?,
            ExprForm::Call => {
                let mut parts = reader.call_parts(&object)?;
                stack.push(CompileStep::Emit(Call(parts.len() as u32)));
                compiled.emit(Constant(parts.next().expect("a call has a function").unbind()));
                stack.enter(reader, &object, parts.map(|part| CompileStep::Legacy(part, true)))?;
            }
            ExprForm::List => {
                let items = reader.list_items(&object)?;
                stack.push(CompileStep::Emit(List(items.len() as u32)));
                stack.enter(reader, &object, items.map(legacy))?;
            }
            ExprForm::Dict if is_argument => {
                let dict = object.cast::<PyDict>()?;
                stack.push(CompileStep::Emit(Dict(2 * dict.len() as u32)));
                let parts = dict.iter().flat_map(<[_; 2]>::from);
                stack.enter(reader, &object, parts.map(CompileStep::Strict))?;
            }
            ExprForm::Container => {
                let items = reader.container_items(&object)?;
                stack.push(CompileStep::Emit(Container(
                    items.len() as u32,
                    object.clone().unbind(),
                )));
                stack.enter(reader, &object, items.into_iter().map(legacy))?;
            }
            ExprForm::Dict | ExprForm::Literal => compiled.emit(Constant(object.unbind())),
        }
        Ok(())
    }

    fn expand_node(&mut self, node: &Object<'py>) -> PyResult<()> {
        static SUBGRAPH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let Self { reader, stack, compiled } = self;
        let dask = reader.dask.expect("a node is of one of Dask's classes");
        let (py, class) = (node.py(), node.get_type());
        let constant = |object: Object<'py>| CompileStep::Emit(Constant(object.unbind()));
        if dask.is_task(node) {
            let mut function = node.getattr(intern!(py, "func"))?;
            if function.is(&dask.subgraph) {
                // Dask's own function would order the inner graph in Python, which costs more
                // than running its tasks.
                function = SUBGRAPH.import(py, "redpoll._native", "evaluate_subgraph")?.clone();
            }
            compiled.emit(Constant(function.unbind()));
            let arguments = match node.getattr(intern!(py, "args"))?.cast_into::<PyTuple>() {
                Ok(tuple) => tuple,
                Err(other) => other.into_inner().cast_into::<PyList>()?.to_tuple(),
            };
            let keywords = node.getattr(intern!(py, "kwargs"))?.cast_into::<PyDict>()?;
            let count = arguments.len() as u32 + 1;
            let arguments = arguments.iter().map(CompileStep::Strict);
            if keywords.is_empty() {
                stack.push(CompileStep::Emit(Call(count)));
                stack.enter(reader, node, arguments)?;
            } else {
                stack.push(CompileStep::Emit(CallWithKeywords(count + 1)));
                stack.push(CompileStep::Emit(Dict(2 * keywords.len() as u32)));
                let entry = |(name, value)| [constant(name), CompileStep::Strict(value)];
                stack.enter(reader, node, arguments.chain(keywords.iter().flat_map(entry)))?;
            }
        } else if class.is(&dask.data) {
            compiled.emit(Constant(node.getattr(intern!(py, "value"))?.unbind()));
        } else if class.is(&dask.alias) {
            stack.push(CompileStep::Reference(node.getattr(intern!(py, "target"))?));
        } else {
            // A node of an unknown class is called with a dict of its inputs, as Dask would.
            let keys = reader.node_inputs(node)?.collect::<PyResult<Vec<_>>>()?;
            compiled.emit(Constant(node.clone().unbind()));
            stack.push(CompileStep::Emit(Call(2)));
            stack.push(CompileStep::Emit(Dict(2 * keys.len() as u32)));
            let entry = |key: Object<'py>| [constant(key.clone()), CompileStep::Reference(key)];
            stack.enter(reader, node, keys.into_iter().flat_map(entry))?;
        }
        Ok(())
    }
}
