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
    """What a hook knows of the run. Make one yourself to try a hook in a test."""

    client: str | Any = None
    """The client's name; None in `setup`, `init` and `test`."""
    index: int | Any = None
    """The client's index in the roster; None in `setup`, `init` and `test`."""
    clients: int = 1
    """How many clients the roster has."""
    round: int = 0
    """The round, from 1; 0 in `setup` and `init`."""
    config: dict[str, Any] = field(default_factory=dict)
    """A copy of the run's config."""
    run_seed: int = 0
    """The run's seed, for splitting data."""
    seed: int = 0
    """32 bits from the run's seed, the round and the client's name."""
    device: str = "cpu"
    """What to compute on, as PyTorch's `.to()` takes it."""
    cache: Any = field(default=None, repr=False)
    """What `setup` returned in this process."""
    state: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What the client keeps between rounds. Only changes made in an accepted `train` last."""
    extra: Any = field(default=None, repr=False)
    """What the round has sent beside the model."""
    # `is_coordinator` and `has_asked`. Copies of a context share this dict, and copying does not
    # count as reading `is_coordinator`.
    _role: dict[str, bool] = field(default_factory=dict, repr=False, compare=False)
    _server: ServerOnDemand | None = field(default=None, repr=False, compare=False)
    _private: Private | None = field(default=None, repr=False, compare=False)

    @property
    def private(self) -> Private:
        """In `train`, DP-SGD that protects single records: see `Private.opacus`."""
        if self._private is None:
            self._private = Private()
        return self._private

    def _offer_private(self, native: _native.PrivateTraining) -> None:
        self._private = Private(native)

    @property
    def server(self) -> Server | Any:
        """In `init`, the run's `Server`; otherwise None. Its first use starts the runner.

        Such an `init` is checkpointed, and is not called again when the run is resumed.
        """
        return None if self._server is None else self._server.get()

    def _offer_server(self, start: _native.ServerStart) -> None:
        self._server = ServerOnDemand(start)

    def _commit_server(self) -> None:
        if self._server is not None:
            self._server.commit()

    @property
    def is_coordinator(self) -> bool:
        """Whether the hook is the coordinator's: `init`, `test`, `duration` and their `setup`."""
        # If `setup` reads this, its result is not shared between the coordinator and clients.
        self._role["has_asked"] = True
        return self._role.get("is_coordinator", False)

    @is_coordinator.setter
    def is_coordinator(self, value: bool) -> None:
        self._role = {"is_coordinator": value}


class App:
    """The hooks that a run calls, of which it needs only `train`, and the functions to serve.

    Before each hook, Python's, NumPy's and PyTorch's global generators are seeded with `ctx.seed`.
    On a worker with `--secret-seed`, a client's hooks get secret entropy in its place.

    Args:
        version: A worker whose app has another is turned away.
        name: The study's name. Where a run's app and a worker's both have one, they must match.
    """

    def __init__(self, version: str = "1", *, name: str | None = None) -> None:
        self.version = _checks.text("version", version)
        self._name = _checks.optional(_checks.text, "name", name)
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._queries: dict[str, Callable[..., Any]] = {}
        # Where `redpoll run` found this app: FILE:NAME, or a Flower project's folder.
        self._source: str | None = None
        # The files that were imported while the app was loaded from `_source`.
        self._files: Files | None = None

    def setup(self, hook: _Hook) -> _Hook:
        """`hook(ctx)` runs once in each process, before any other. Its result is `ctx.cache`.

        That includes the coordinator, if it runs `init` or `test`: see `ctx.is_coordinator`.
        """
        return self._set("setup", hook)

    def init(self, hook: _Hook) -> _Hook:
        """`hook(ctx)` gives the first model, unless the run is given one."""
        return self._set("init", hook)

    def train(self, hook: _Hook) -> _Hook:
        """`hook(model, ctx)` runs on a client, and gives an `Update`, or None to sit out."""
        return self._set("train", hook)

    def evaluate(self, hook: _Hook) -> _Hook:
        """`hook(model, ctx)` runs on a client with the new model, and gives a `Score` or None."""
        return self._set("evaluate", hook)

    def test(self, hook: _Hook) -> _Hook:
        """`hook(model, ctx)` runs on the coordinator with the new model, and gives metrics."""
        return self._set("test", hook)

    def export(self, hook: _Hook) -> _Hook:
        """`hook(model, folder, ctx)` writes the final model in its native form, into a new folder.

        That becomes `export` in the run's folder when a loop of rounds has ended, and a worker's
        `--save-model` if that has no checkpoint's extension.
        """
        return self._set("export", hook)

    def round(self, hook: _Hook) -> _Hook:
        """`hook(model, server)` runs on the coordinator, and gives the round's model.

        Without it, a round is `return server.train(model).aggregate()`. See `Server`.
        """
        return self._set("round", hook)

    def duration(self, hook: _Hook) -> _Hook:
        """`hook(ctx)` gives the seconds that a simulated client trains, or None to drop out.

        It runs on the coordinator. Deadlines are then judged on a simulated clock: `Round.clock`.
        """
        return self._set("duration", hook)

    @overload
    def query(self, hook: _Hook, *, name: str | None = None) -> _Hook: ...
    @overload
    def query(self, *, name: str) -> Callable[[_Hook], _Hook]: ...
    def query(self, hook: Any = None, *, name: str | None = None) -> Any:
        """`hook(value, ctx)` runs on a client when its name, or `name`, is asked. None sits out."""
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
        """Serves a function under its own name, or `name`. It takes and gives plain values."""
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
