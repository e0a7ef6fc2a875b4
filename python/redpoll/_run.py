"""`Run`, which trains an app and asks its clients."""

import inspect
import math
import os
import weakref
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from redpoll import _checks, _native, _sources
from redpoll._app import App
from redpoll._config import Config
from redpoll._errors import BadValue
from redpoll._round import Round
from redpoll._runners import DaskRunner, FleetRunner, LocalRunner, Runner, StoreRunner
from redpoll._server import Replies, call_arguments
from redpoll._terms import Privacy, Secure, privacy_fields, secure_text
from redpoll.strategies import Strategy, _spec


@dataclass(frozen=True)
class Online:
    """A roster for a fleet that keeps changing: each round picks from the clients then online.

    Pass it as a run's `clients`.
    """

    at_least: int = 1
    """A round waits until this many clients are online. A simulation has this many."""

    def __post_init__(self) -> None:
        _checks.count("at_least", self.at_least, least=1)


@dataclass(frozen=True)
class Asynchronous:
    """Asynchronous rounds (FedBuff), in which no client waits for another.

    Pass it as a run's `asynchronous`. The model takes a step each time that `every` updates have
    arrived, and each step counts as one round.
    """

    every: int
    """How many updates make one step."""
    concurrency: int
    """How many clients train at once. A client that finishes is replaced."""
    power: float = 0.5
    """An update that began τ steps ago weighs `(1 + τ) ** -power` times as much as a fresh one."""
    max_staleness: int = 20
    """An update that began more steps ago than this is dropped. Its client's state is rolled
    back."""


@dataclass(frozen=True)
class ClientCheck:
    """What `Run.check` has found out about one client.

    The field for a step is None if the check did not reach that step.
    """

    client: str | None
    """The client's name. If the roster is a count, None stands for the places that no worker has
    taken."""
    is_there: bool
    """Whether the client has appeared."""
    has_code: bool | None
    """Whether the client has an app that fits the run, or has approved the shipped app."""
    accepts_terms: bool | None
    """Whether the client's policy and its privacy terms allow the run."""
    sets_up: bool | None
    """Whether the client's app loads, and its `setup` succeeds."""
    digest: str | None
    """The digest of the client's app, if the client is a real worker."""
    problem: str | None
    """Why the client is not ready, or None if it is ready."""


class Run:
    """One training run of an app. Call `rounds` to train.

    If the folder `out` already holds a run, that run is resumed.

    Args:
        app: The `App` whose hooks the run calls.
        clients: The roster of all the run's clients: a list of names, or a count. With a count,
            simulated clients are named `"0"`, `"1"` and so on, and real workers fill the roster in
            the order in which they join. `Online` takes whichever workers are online.
        fraction: The share of the roster that trains in a round.
        strategy: How updates are combined: `"name"`, `"name:key=value,..."`, or an object from
            `redpoll.strategies`.
        seed: Decides every random choice of the run.
        config: A dict of values, which hooks read as `ctx.config`.
        quorum: The share of the picked clients that must succeed.
        deadline: The seconds after which the clients that have not finished a round are cut off. In
            a simulation, each client's time counts from its own start.
        retries: How many more tries a round gets if it has no quorum. `math.inf` sets no limit.
        interval: The minimum seconds from the start of one round to the start of the next.
        max_samples: The most samples that a client is weighted by. A client that claims more counts
            as having this many.
        max_reply: By how many bytes a reply may be larger than what its client was sent; 64 MiB by
            default.
        evaluate_every: With N, `evaluate` and `test` run in every Nth round. With 0, they never
            run.
        evaluate_fraction: The share of the roster that runs `evaluate`.
        keep_best: The metric that decides which model is kept as `best.safetensors`, such as
            `"test.accuracy:max"`.
        out: The run's folder. By default it is a temporary folder, which lasts only as long as this
            object.
        runner: Where the clients execute; by default a `LocalRunner`.
        model: The first model or its path, in place of the app's `init`.
        buffers: Globs or indices of more tensors to treat as buffers. A buffer gets the plain
            weighted mean under a server optimiser, and is never compressed.
        reset_state: The clients that go on with an empty `ctx.state`, or `"*"` for all. Each client
            is reset only once, however often the run is resumed with its name here.
        secure: True or a `Secure` turns on secure aggregation. The coordinator then learns only
            sums over several clients.
        privacy: A `Privacy` turns on differential privacy. The sums then have noise that protects
            whole clients.
        privacy_key: A file of 32 secret bytes from which the noise is drawn. It is created if it
            does not exist. With the same file, a simulation gives bit-identical results. By default
            a run draws its own key.
        abandon_round: Gives up the secure sums of a round that was under way, and runs that round
            again.
        ship: Offers the app's files to the workers that have `--apps`.
        include: Globs of more files in the app's folder to ship, and to count in the app's digest.
            The digest is a hash of the app's files.
        same_code: Turns away a worker whose app has another digest.
        identity: The folder of the `redpoll identity` that signs a shipped app; by default this
            machine's identity, if it has one.
        keep_every: With N, keeps all of every Nth round, so that another run can `fork` from it.
        fork: Starts this run from a round that another run has kept, such as `"runs/old:5"`.
        patience: Stops the run after this many evaluations without a new best model by `keep_best`.
        deliver: The model that workers with `--save-model` get: `"last"` or `"best"`.
        evaluate_first: Also scores the first model, as round 0.
        compress: How clients compress their updates: `"int8"`, `"int4"` or `"topk:keep=0.01"`.
        compress_down: How the coordinator compresses the model's change that it sends to clients,
            with the same choices. The run goes on from the model that the compressed change gives.
        asynchronous: An `Asynchronous`, or the text that `--asynchronous` takes, makes rounds
            asynchronous. No client then waits for another.
        tensorboard: Also writes the metrics for TensorBoard, to `tensorboard/` in `out`.
    """

    def __init__(
        self,
        app: App,
        clients: int | Iterable[str] | Online,
        *,
        fraction: float = 1.0,
        strategy: str | Strategy = "fedavg",
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        quorum: float = 1.0,
        deadline: float | None = None,
        retries: int | float = 0,
        interval: float | None = None,
        max_samples: int | None = None,
        max_reply: int | None = None,
        evaluate_every: int = 1,
        evaluate_fraction: float = 1.0,
        keep_best: str | None = None,
        out: str | os.PathLike[str] | None = None,
        runner: Runner | None = None,
        model: Any = None,
        buffers: Iterable[str | int] | None = None,
        reset_state: Iterable[str] = (),
        secure: bool | Secure | None = None,
        privacy: Privacy | None = None,
        privacy_key: str | os.PathLike[str] | None = None,
        abandon_round: bool = False,
        ship: bool = False,
        include: str | Iterable[str] = (),
        same_code: bool = False,
        identity: str | os.PathLike[str] | None = None,
        keep_every: int | None = None,
        fork: str | None = None,
        patience: int | None = None,
        deliver: str = "last",
        evaluate_first: bool = False,
        compress: str | None = None,
        compress_down: str | None = None,
        asynchronous: Asynchronous | str | None = None,
        tensorboard: bool = False,
    ) -> None:
        runner = LocalRunner() if runner is None else runner
        if not isinstance(app, App):
            raise TypeError(f"app must be a redpoll.App, not {app!r}")
        if not isinstance(runner, LocalRunner | DaskRunner | StoreRunner | FleetRunner):
            # The message leaves out the value, which may be a URL with a password.
            kind = type(runner).__name__
            raise TypeError(f"runner must be one such as redpoll.LocalRunner(), not {kind}")
        settings = {
            "clients": _roster(clients),
            "fraction": _checks.number("fraction", fraction),
            "strategy": _spec(strategy),
            "seed": _checks.count("seed", seed),
            "config": {} if config is None else config,
            "quorum": _checks.number("quorum", quorum),
            "deadline": _checks.seconds("deadline", deadline),
            "retries": 2**64 - 1 if retries == math.inf else _checks.count("retries", retries),
            "interval": _checks.seconds("interval", interval),
            "max_samples": _checks.optional(_checks.count, "max_samples", max_samples),
            "max_reply": _checks.optional(_checks.count, "max_reply", max_reply),
            "evaluate_every": _checks.count("evaluate_every", evaluate_every),
            "evaluate_fraction": _checks.number("evaluate_fraction", evaluate_fraction),
            "keep_best": _checks.optional(_checks.text, "keep_best", keep_best),
            "out": _checks.path("out", out),
            "model": model,
            "buffers": _checks.buffers(buffers),
            "reset_state": _checks.names(
                [reset_state] if isinstance(reset_state, str) else reset_state
            ),
            "secure": secure_text(secure),
            "privacy": privacy_fields(privacy),
            "privacy_key": _checks.path("privacy_key", privacy_key),
            "abandon_round": bool(abandon_round),
            "ship": bool(ship),
            "include": [
                _checks.text("include", pattern)
                for pattern in ([include] if isinstance(include, str) else include)
            ],
            "same_code": bool(same_code),
            "identity": _checks.path("identity", identity),
            "keep_every": _checks.optional(_checks.count, "keep_every", keep_every),
            "fork": _checks.optional(_checks.text, "fork", fork),
            "patience": _checks.optional(_checks.count, "patience", patience),
            "deliver": _checks.text("deliver", deliver),
            "evaluate_first": bool(evaluate_first),
            "compress": _checks.optional(_checks.text, "compress", compress),
            "compress_down": _checks.optional(_checks.text, "compress_down", compress_down),
            "asynchronous": _asynchronous_text(asynchronous),
            "tensorboard": bool(tensorboard),
            "files": app._files or _sources.of_imported(app),
        }
        self._native = _native.Run(app, settings, runner)
        self._config = Config(self._native.config(), self._native.set_config)
        self._out = self._native.out()
        # At exit too, so that workers end in good order and a temporary folder is removed.
        weakref.finalize(self, self._native.close)

    def rounds(self, last: int) -> Generator[Round, None, None]:
        """Runs the rounds up to number `last`, and yields each `Round` once it is committed.

        When the loop ends or you leave it, the workers end and the run's folder is released. A
        later call goes on from the last committed round, unless a round hook or `patience` has
        stopped the run.

        Raises:
            RoundFailed: A round ended without a quorum.
            BudgetSpent: The next release would exceed the privacy budget.
        """
        return self._rounds(_checks.count("the last round", last))

    def _rounds(self, last: int) -> Generator[Round, None, None]:
        try:
            while fields := self._native.next_round(last, self._config):
                yield Round(**fields)
        except GeneratorExit:
            # `Config` does not notice changes inside its lists and dicts.
            self._native.set_config_if_idle(self._config)
            raise
        finally:
            self._native.pause()

    def ask(self, name: str, value: Any = None, clients: Iterable[str] | None = None) -> Replies:
        """Calls the query `name` with `value`, and returns the clients' answers.

        The query goes to `clients`, or by default to all clients. It changes no state. Inside a
        loop over `rounds`, the call uses that loop's workers. Otherwise it starts and ends its own
        workers.

        Raises:
            RoundFailed: Too few clients succeeded for the quorum.
        """
        name, call = _checks.text("a query's name", name), call_arguments(None, value, clients)
        return Replies(self._native.ask(name, call, self._config))

    def evaluate(self, model: Any = None) -> Replies:
        """Has all clients score a model, and returns each client's `Score`. It changes no state.

        `model` is a model or the path of its file; by default the run's current model.
        """
        return Replies(self._native.evaluate(self._found(model), self._config))

    def cross_evaluate(self, model: Any = None) -> dict[str, dict[str, dict[str, float]]]:
        """Has each client train the model, and all clients score each result. It changes no state.

        Returns `{trained_by: {scored_by: metrics}}`, where both keys are clients' names. The scores
        of the original model are under `"global"`.
        """
        return self._native.cross_evaluate(self._found(model), self._config)

    def check(self) -> list[ClientCheck]:
        """Checks whether each client is ready for the next round. It changes no state.

        The check does all the steps that come before the round, and reports how far each client
        got. It waits for workers to appear until the run's deadline, or for 15 s if the run has no
        deadline.
        """
        return [ClientCheck(*fields) for fields in self._native.check(self._config)]

    def _found(self, model: Any) -> Any:
        """`model`, or its path if it is the bare name of a file in the run's folder."""
        is_bare = isinstance(model, str) and os.path.basename(model) == model
        if not is_bare or not (self._out / model).is_file():
            return model
        if os.path.exists(model) and not os.path.samefile(model, self._out / model):
            raise BadValue(f"there is a {model} both here and in {self._out}: give a whole path")
        return self._out / model

    @property
    def round(self) -> int:
        """The number of the last committed round; 0 before the first."""
        return self._native.round()

    @property
    def model(self) -> Any:
        """A copy of the last committed round's model, or of the first model."""
        return self._native.model().copy()

    @property
    def history(self) -> list[dict[str, int | float]]:
        """A flat row for each round that `out` holds, ready for `pandas.DataFrame`.

        A row has `round`, the metrics, the counts of `clients`, `failures` and `samples`,
        `bytes_up`, `bytes_down`, `seconds` and the Unix `time`. It also has the simulated `clock`
        and `epsilon`, if the run has them. Under `privacy`, a row has no counts and no times.
        """
        return _native.history(self._out)

    @property
    def out(self) -> Path:
        """The run's folder."""
        return self._out

    @property
    def config(self) -> dict[str, Any]:
        """The run's config. Assignments to it apply from the next round, and are checkpointed."""
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any]) -> None:
        self._config._change(Config._fill, config)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have attributes of its own with these names.
        if name in _SETTINGS and type(self) is Run:
            raise AttributeError(
                f"a run's {name} can't be assigned: make a new Run with the same out. "
                "Only run.config changes between rounds"
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Run stays with the coordinator; hooks get what they need from ctx")


_SETTINGS = inspect.signature(Run).parameters.keys() - {"config"}


def _roster(clients: object) -> int | list[str] | Online:
    if isinstance(clients, Online):
        return clients
    if isinstance(clients, Iterable) and not isinstance(clients, str):
        return _checks.names(clients)
    return _checks.count("clients", clients, least=1)


def _asynchronous_text(given: object) -> str | None:
    """`asynchronous` as `--asynchronous` takes it."""
    if given is None or isinstance(given, str):
        return given
    if not isinstance(given, Asynchronous):
        raise TypeError(f"asynchronous must be a redpoll.Asynchronous, not {given!r}")
    counts = ("every", "concurrency", "max_staleness")
    options = [f"{name}={_checks.count(name, getattr(given, name))}" for name in counts]
    return ",".join([*options, f"power={_checks.number('power', given.power)!r}"])
