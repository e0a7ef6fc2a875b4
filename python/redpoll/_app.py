"""`App`, which holds the user's hooks and functions, and the `Context` that hooks get."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from redpoll import _checks, _native
from redpoll._private import Private
from redpoll._server import Server, ServerOnDemand
from redpoll._sources import Files

_Hook = TypeVar("_Hook", bound=Callable[..., Any])

# The app that was last given a function of each name.
owners: weakref.WeakValueDictionary[str, "App"] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class Context:
    """What a hook knows about the run, and gets as its argument `ctx`.

    To try a hook in a test, you can make a context yourself.
    """

    client: str | Any = None
    """The client's name; None in `setup`, `init` and `test`."""
    index: int | Any = None
    """The client's index in the roster; None in `setup`, `init` and `test`."""
    clients: int = 1
    """How many clients the roster has."""
    round: int = 0
    """The round's number, counted from 1. It is 0 in `setup` and `init`."""
    config: dict[str, Any] = field(default_factory=dict)
    """A copy of the run's config."""
    run_seed: int = 0
    """The run's seed. Use it to split data."""
    seed: int = 0
    """A 32-bit seed, made from the run's seed, the round and the client's name."""
    device: str = "cpu"
    """The device to compute on, as a string for PyTorch's `.to()`."""
    cache: Any = field(default=None, repr=False)
    """What `setup` returned in this process."""
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Values that the client keeps between rounds. Only changes made in an accepted `train`
    last."""
    extra: Any = field(default=None, repr=False)
    """What the round hook or the strategy has sent along with the model, or None."""
    # `is_coordinator` and `has_asked`. Copies of a context share this dict, and copying does not
    # count as reading `is_coordinator`.
    _role: dict[str, bool] = field(default_factory=dict, repr=False, compare=False)
    _server: ServerOnDemand | None = field(default=None, repr=False, compare=False)
    _private: Private | None = field(default=None, repr=False, compare=False)

    @property
    def private(self) -> Private:
        """In `train`, the way to use DP-SGD, which protects single records. See its `opacus`."""
        if self._private is None:
            self._private = Private()
        return self._private

    def _offer_private(self, native: _native.PrivateTraining) -> None:
        self._private = Private(native)

    @property
    def server(self) -> Server | Any:
        """In `init`, the run's `Server`, which can call the clients. In other hooks, None.

        The first use of it starts the runner. The result of an `init` that uses it is checkpointed,
        and that `init` is not called again when the run is resumed.
        """
        return None if self._server is None else self._server.get()

    def _offer_server(self, start: _native.ServerStart) -> None:
        self._server = ServerOnDemand(start)

    def _commit_server(self) -> None:
        if self._server is not None:
            self._server.commit()

    @property
    def is_coordinator(self) -> bool:
        """Whether the hook runs on the coordinator.

        It is True in `init`, `test`, `duration` and the coordinator's `export`, and in the `setup`
        that the coordinator runs for those hooks.
        """
        # If `setup` reads this, its result is not shared between the coordinator and clients.
        self._role["has_asked"] = True
        return self._role.get("is_coordinator", False)

    @is_coordinator.setter
    def is_coordinator(self, value: bool) -> None:
        self._role = {"is_coordinator": value}


class App:
    """Your code: the hooks that a run calls, and the functions that a worker serves.

    Each method is a decorator that registers a function, as in `@app.train`. To train, an app needs
    only `train`, and a first model from `init` or from the run's `model`.

    Before each hook, the global generators of Python, NumPy and PyTorch are seeded with `ctx.seed`.
    On a worker with `--secret-seed`, a client's hooks get secret entropy instead.

    Args:
        version: The app's version. A run turns away a worker whose app has another version.
        name: The study's name. If a run's app and a worker's app both have a name, the names must
            match.
    """

    def __init__(self, version: str = "1", *, name: str | None = None) -> None:
        self.version = _checks.text("version", version)
        """The app's version."""
        self._name = _checks.optional(_checks.text, "name", name)
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._queries: dict[str, Callable[..., Any]] = {}
        # Where `redpoll run` found this app: FILE:NAME, or a Flower project's folder.
        self._source: str | None = None
        # The files that were imported while the app was loaded from `_source`.
        self._files: Files | None = None

    def setup(self, hook: _Hook) -> _Hook:
        """Registers `hook(ctx)`, which runs once in each process, before any other hook.

        Other hooks find its result in `ctx.cache`. The hook also runs on the coordinator, if the
        coordinator runs `init` or `test`. Check `ctx.is_coordinator` to tell the two apart.
        """
        return self._set("setup", hook)

    def init(self, hook: _Hook) -> _Hook:
        """Registers `hook(ctx)`, which returns the first model, unless the run is given one."""
        return self._set("init", hook)

    def train(self, hook: _Hook) -> _Hook:
        """Registers `hook(model, ctx)`, which trains the model on a client.

        The hook returns an `Update`, or None to skip the round.
        """
        return self._set("train", hook)

    def evaluate(self, hook: _Hook) -> _Hook:
        """Registers `hook(model, ctx)`, which scores the round's new model on a client.

        The hook returns a `Score`, or None to skip the evaluation.
        """
        return self._set("evaluate", hook)

    def test(self, hook: _Hook) -> _Hook:
        """Registers `hook(model, ctx)`, which scores the round's new model on the coordinator.

        The hook returns a dict of metrics.
        """
        return self._set("test", hook)

    def export(self, hook: _Hook) -> _Hook:
        """Registers `hook(model, folder, ctx)`, which saves the final model in its native form.

        The hook writes its files into `folder`, which is new. When a loop of rounds has ended, that
        folder becomes `export` in the run's folder. On a worker, it becomes the path given as
        `--save-model`, if that path does not have a checkpoint's extension.
        """
        return self._set("export", hook)

    def round(self, hook: _Hook) -> _Hook:
        """Registers `hook(model, server)`, which replaces the built-in round.

        The hook runs on the coordinator, calls the clients through a `Server`, and returns the new
        model. The built-in round is `return server.train(model).aggregate()`.
        """
        return self._set("round", hook)

    def duration(self, hook: _Hook) -> _Hook:
        """Registers `hook(ctx)`, which returns the seconds that a simulated client takes to train.

        If the hook returns None, the client drops out. The hook runs on the coordinator. With it,
        deadlines are judged on a simulated clock, which `Round.clock` shows.
        """
        return self._set("duration", hook)

    @overload
    def query(self, hook: _Hook, *, name: str | None = None) -> _Hook: ...
    @overload
    def query(self, *, name: str) -> Callable[[_Hook], _Hook]: ...
    def query(self, hook: Any = None, *, name: str | None = None) -> Any:
        """Registers `hook(value, ctx)` as a query, which `Run.ask` and `Server.ask` can call.

        The query has the hook's name, unless you give `name`. The hook runs on a client, and
        returns the client's answer, or None to give no answer.
        """
        if hook is None and name is not None:
            return lambda hook: self.query(hook, name=name)
        if not callable(hook):
            raise TypeError(f"app.query takes a function, not {hook!r}")
        name = _checks.text("name", getattr(hook, "__name__", None) if name is None else name)
        self._queries[name] = hook
        return hook

    @overload
    def function(self, function: _Hook, *, name: str | None = None) -> _Hook: ...
    @overload
    def function(self, *, name: str) -> Callable[[_Hook], _Hook]: ...
    def function(self, function: Any = None, *, name: str | None = None) -> Any:
        """Registers a function for workers to serve. It takes and returns plain values.

        Callers ask for the function by its own name, unless you give `name`.
        """
        if function is None and name is not None:
            return lambda function: self.function(function, name=name)
        if not callable(function):
            raise TypeError(f"app.function takes a function, not {function!r}")
        name = _checks.text("name", getattr(function, "__name__", None) if name is None else name)
        self._functions[name], owners[name] = function, self
        return function

    def _set(self, name: str, hook: _Hook) -> _Hook:
        if not callable(hook):
            raise TypeError(f"app.{name} takes a function, not {hook!r}")
        self._hooks[name] = hook
        return hook
