//! A Python app as a Rust one, on the coordinator and in workers.

use std::ffi::OsString;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};
use redpoll::{App, Context, Model, UserError};
use redpoll_worker::child::{self, Program};

use crate::errors::{BadValue, Raise, users_code};
use crate::files::files;
use crate::{functions, models, updates, values};

/// One of the user's functions.
struct PyHook {
    name: &'static str,
    function: Py<PyAny>,
}

impl PyHook {
    /// Calls the function, and converts its result with `read`, which also gets the call's `ctx`.
    fn call<T>(
        &self,
        model: Option<Model>,
        context: &mut Context,
        read: impl FnOnce(&Bound<'_, PyAny>, &Bound<'_, PyAny>, &mut Context) -> PyResult<T>,
    ) -> Result<T, UserError> {
        static CALL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        users_code(|py| {
            let ctx = context_to_python(py, context)?;
            let model = model.map(|model| models::to_python(py, model)).transpose()?;
            let arguments = PyTuple::new(py, model)?;
            let call = CALL.import(py, "redpoll._calls", "call")?;
            let result = call.call1((
                &self.function,
                arguments,
                &ctx,
                context.threads,
                context.seeding.name(),
            ))?;
            read(&result, &ctx, context).map_err(|error| {
                match error.is_instance_of::<PyTypeError>(py) {
                    true => BadValue::new_err(format!(
                        "{}'s result is refused: {}",
                        self.name,
                        error.value(py)
                    )),
                    false => error,
                }
            })
        })
    }
}

fn context_to_python<'py>(py: Python<'py>, context: &mut Context) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let config = values::to_python(py, std::mem::take(&mut context.config).into())?;
    let state = values::to_python(py, std::mem::take(&mut context.state).into())?;
    let Context { client, index, clients, round, run_seed, seed, device, .. } = &*context;
    let cache = context.cache::<Py<PyAny>>();
    let role = [(intern!(py, "is_coordinator"), context.role.is_coordinator)].into_py_dict(py)?;
    let fields =
        (client, index, clients, round, config, run_seed, seed, device, cache, state, role);
    CLASS.import(py, "redpoll._app", "Context")?.call1(fields)
}

pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<App> {
    let hooks = object.getattr("_hooks")?;
    let hook = |name| {
        hooks.get_item(name).ok().map(|function| PyHook { name, function: function.unbind() })
    };
    let mut app = App::new(object.getattr("version")?.extract::<String>()?);
    if let Some(hook) = hook("setup") {
        app = app.setup(move |context| {
            hook.call(None, context, |cache, ctx, context| {
                if ctx.getattr("_role")?.contains("has_asked")? {
                    context.is_coordinator();
                }
                Ok(cache.clone().unbind())
            })
        });
    }
    if let Some(hook) = hook("init") {
        app = app.init(move |context| {
            hook.call(None, context, |model, _, _| models::given(model, &mut files(None)))
        });
    }
    if let Some(hook) = hook("train") {
        app = app.train(move |model, context| {
            hook.call(Some(model), context, |update, ctx, context| {
                let state = ctx.getattr(intern!(ctx.py(), "state"))?;
                context.state = values::dict_from_python(&state, "ctx.state")?;
                let skipped = &mut context.skipped_metrics;
                let mut read =
                    || updates::read(&updates::parts(update)?, &mut files(None), skipped);
                (!update.is_none()).then(&mut read).transpose()
            })
        });
    }
    if let Some(hook) = hook("evaluate") {
        app = app.evaluate(move |model, context| {
            hook.call(Some(model), context, |score, _, context| {
                (!score.is_none())
                    .then(|| updates::score(score, &mut context.skipped_metrics))
                    .transpose()
            })
        });
    }
    if let Some(hook) = hook("test") {
        app = app.test(move |model, context| {
            hook.call(Some(model), context, |metrics, _, context| {
                updates::metrics(metrics, &mut context.skipped_metrics)
            })
        });
    }
    app.config_hooks = ["instruct_train", "instruct_evaluate"].map(|name| {
        let hook = hook(name)?;
        Some(Arc::new(move |context: &mut Context| {
            hook.call(None, context, |more, _, _| values::dict_from_python(more, "the config"))
        }) as _)
    });
    for (name, function) in values::entries(&object.getattr("_functions")?)?.unwrap_or_default() {
        app.functions
            .own
            .insert(name.extract()?, Arc::new(functions::PyCallable(function.unbind())));
    }
    app.functions.importer = Some(functions::import);
    let object = object.clone().unbind();
    Ok(app.started_by(move || Ok(users_code(|py| program(py, object.bind(py)))?)))
}

/// How to start a process that serves `app`: an `App`, the path of its file, or none.
pub(crate) fn program<'py>(py: Python<'py>, app: impl IntoPyObject<'py>) -> PyResult<Program> {
    read_program(&py.import("redpoll._worker")?.call_method1("program", (app,))?)
}

pub(crate) fn read_program(program: &Bound<'_, PyAny>) -> PyResult<Program> {
    let (command, payload): (Vec<OsString>, Bound<'_, PyAny>) = program.extract()?;
    Ok(Program { command, payload: values::from_python(&payload, "the payload")? })
}

/// Serves the app that `start(payload, crash_log)` gives, until the parent has no more calls.
#[pyfunction]
pub(crate) fn serve(py: Python<'_>, start: Py<PyAny>) -> PyResult<()> {
    let served = py.detach(|| {
        child::serve(|child::ChildInput { payload, crash_log }| {
            let app = users_code(|py| {
                from_python(&start.bind(py).call1((values::to_python(py, payload)?, crash_log))?)
            })?;
            Ok(redpoll_worker::client::service(app))
        })
    });
    served.map_err(Raise::raise)
}
