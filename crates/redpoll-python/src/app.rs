//! A Python app as a Rust one, on the coordinator and in workers.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};
use redpoll::{App, AppRound, Context, Model, Server, UserError, Value};
use redpoll_worker::apps::AppSource;
use redpoll_worker::child::{self, Program};

use crate::errors::{BadValue, Raise, users_code};
use crate::files::files;
use crate::privacy::PyPrivateTraining;
use crate::server::{PyServer, PyServerStart};
use crate::{functions, models, updates, values};

/// One of the user's functions.
struct PyHook {
    name: &'static str,
    function: Py<PyAny>,
}

/// What a hook is given before its `ctx`.
enum HookInput {
    Nothing,
    Model(Model),
    Value(Value),
    ModelAndFolder(Model, PathBuf),
}

impl PyHook {
    /// Calls the function, and converts its result with `read`, which also gets the call's `ctx`.
    fn call<T>(
        &self,
        input: HookInput,
        context: &mut Context,
        read: impl FnOnce(&Bound<'_, PyAny>, &Bound<'_, PyAny>, &mut Context) -> PyResult<T>,
    ) -> Result<T, UserError> {
        static CALL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        users_code(|py| {
            let ctx = context_to_python(py, context)?;
            let input = match input {
                HookInput::Nothing => vec![],
                HookInput::Model(model) => vec![models::to_python(py, model)?],
                HookInput::Value(value) => vec![values::to_python(py, value)?],
                HookInput::ModelAndFolder(model, folder) => {
                    vec![models::to_python(py, model)?, folder.into_pyobject(py)?]
                }
            };
            let call = CALL.import(py, "redpoll._calls", "call")?;
            let result = call.call1((
                &self.function,
                PyTuple::new(py, input)?,
                &ctx,
                context.threads,
                context.seeding.name(),
            ))?;
            read(&result, &ctx, context).map_err(|error| self.refusal(py, error))
        })
    }

    fn call_round(&self, model: Model, server: &Server) -> Result<Model, UserError> {
        // The hook's copy of the model, and its aggregate, reuse the last round's buffers.
        redpoll_sys::memory::keep_buffers(2 * model.layout().bytes());
        users_code(|py| {
            let arguments =
                (&self.function, models::copy_to_python(py, &model)?, PyServer(server.clone()));
            let model = py.import("redpoll._calls")?.call_method1("call_round", arguments)?;
            models::of_any_shape(&model).map_err(|error| self.refusal(py, error))
        })
    }

    /// Turns a `TypeError` from converting the result into the refusal of that result.
    fn refusal(&self, py: Python<'_>, error: PyErr) -> PyErr {
        match error.is_instance_of::<PyTypeError>(py) {
            true => {
                BadValue::new_err(format!("{}'s result is refused: {}", self.name, error.value(py)))
            }
            false => error,
        }
    }
}

fn context_to_python<'py>(py: Python<'py>, context: &mut Context) -> PyResult<Bound<'py, PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let config = values::plain_dict(py, std::mem::take(&mut context.config))?;
    let state = values::own_state(py, std::mem::take(&mut context.state))?;
    let extra = values::to_python(py, std::mem::take(&mut context.extra))?;
    let Context { client, index, clients, round, run_seed, seed, device, .. } = &*context;
    let cache = context.cache::<Py<PyAny>>();
    let role = [(intern!(py, "is_coordinator"), context.role.is_coordinator)].into_py_dict(py)?;
    let fields =
        (client, index, clients, round, config, run_seed, seed, device, cache, state, extra, role);
    let ctx = CLASS.import(py, "redpoll._app", "Context")?.call1(fields)?;
    if context.server.is_some() {
        ctx.call_method1("_offer_server", (PyServerStart(context.clone()),))?;
    }
    ctx.call_method1(intern!(py, "_offer_private"), (PyPrivateTraining(context.private.clone()),))?;
    Ok(ctx)
}

/// Whether an app with or without these hooks can start from a model that is not named tensors.
pub(crate) fn takes_any_shape(has_round: bool, has_train: bool) -> bool {
    has_round || !has_train
}

/// The first model that `object` is or names.
pub(crate) fn first_model(object: &Bound<'_, PyAny>, any_shape: bool) -> PyResult<Model> {
    let read = if any_shape { models::given_of_any_shape } else { models::given };
    read(object, &mut files(None))
}

pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<App> {
    let hooks = object.getattr("_hooks")?;
    let hook = |name| {
        hooks.get_item(name).ok().map(|function| PyHook { name, function: function.unbind() })
    };
    let mut app = App::new(object.getattr("version")?.extract::<String>()?);
    app.name = object.getattr("_name")?.extract()?;
    if let Some(hook) = hook("setup") {
        app = app.setup(move |context| {
            hook.call(HookInput::Nothing, context, |cache, ctx, context| {
                if ctx.getattr("_role")?.contains("has_asked")? {
                    context.is_coordinator();
                }
                Ok(cache.clone().unbind())
            })
        });
    }
    let any_shape = takes_any_shape(hooks.contains("round")?, hooks.contains("train")?);
    if let Some(hook) = hook("init") {
        app = app.init(move |context| {
            hook.call(HookInput::Nothing, context, |model, ctx, _| {
                ctx.call_method0("_commit_server")?;
                first_model(model, any_shape)
            })
        });
    }
    if let Some(hook) = hook("round") {
        app = app.round(move |model, server| hook.call_round(model, server));
    }
    if let Some(hook) = hook("duration") {
        app = app.duration(move |context| {
            hook.call(HookInput::Nothing, context, |seconds, _, _| seconds.extract())
        });
    }
    for (name, function) in values::entries(&object.getattr("_queries")?)?.unwrap_or_default() {
        let hook = PyHook { name: "the query", function: function.unbind() };
        app = app.query(name.extract::<String>()?, move |value, context| {
            hook.call(HookInput::Value(value), context, |it, _, _| {
                values::with_named_tuples(it, "its value")
            })
        });
    }
    if let Some(hook) = hook("train") {
        app = app.train(move |model, context| {
            let had_versions = model.layout().has_module_versions();
            hook.call(HookInput::Model(model), context, |update, ctx, context| {
                let state = ctx.getattr(intern!(ctx.py(), "state"))?;
                context.state = values::state_from_python(&state, "ctx.state")?;
                if update.is_none() {
                    return Ok(None);
                }
                let parts = updates::parts(update)?;
                let model = match context.call.unchecked {
                    true => models::of_any_shape(&parts.model)?,
                    false => models::given(&parts.model, &mut files(None))?,
                };
                if !had_versions && let Some(warning) = model.layout().warning_of_lost_versions() {
                    // Python shows this warning once in each process.
                    ctx.py().import("warnings")?.call_method1("warn", (warning,))?;
                }
                updates::read(&parts, model, &mut context.skipped_metrics).map(Some)
            })
        });
    }
    if let Some(hook) = hook("evaluate") {
        app = app.evaluate(move |model, context| {
            hook.call(HookInput::Model(model), context, |score, _, context| {
                (!score.is_none())
                    .then(|| updates::score(score, &mut context.skipped_metrics))
                    .transpose()
            })
        });
    }
    if let Some(hook) = hook("test") {
        app = app.test(move |model, context| {
            hook.call(HookInput::Model(model), context, |metrics, _, context| {
                let (metrics, pooled) = updates::metrics(metrics, &mut context.skipped_metrics)?;
                context.test_pooled = pooled;
                Ok(metrics)
            })
        });
    }
    if let Some(hook) = hook("export") {
        app = app.export(move |model, folder, context| {
            hook.call(HookInput::ModelAndFolder(model, folder.into()), context, |_, _, _| Ok(()))
        });
    }
    app.config_hooks = ["instruct_train", "instruct_evaluate"].map(|name| {
        let hook = hook(name)?;
        Some(Arc::new(move |context: &mut Context| {
            hook.call(HookInput::Nothing, context, |more, _, _| {
                values::dict_from_python(more, "the config")
            })
        }) as _)
    });
    for (name, function) in values::entries(&object.getattr("_functions")?)?.unwrap_or_default() {
        app.functions
            .own
            .insert(name.extract()?, Arc::new(functions::PyCallable(function.unbind())));
    }
    app.source = source(&object.getattr("_files")?)?;
    app.functions.importer = Some(functions::import);
    let object = object.clone().unbind();
    Ok(app.started_by(move || Ok(users_code(|py| program(py, object.bind(py)))?)))
}

/// Reads a `redpoll._sources.Files`, or None.
pub(crate) fn source(files: &Bound<'_, PyAny>) -> PyResult<Option<AppSource>> {
    let found: Option<(PathBuf, String, Vec<String>)> = files.extract()?;
    Ok(found.map(|(root, entry, files)| AppSource { root, entry, files }))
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
