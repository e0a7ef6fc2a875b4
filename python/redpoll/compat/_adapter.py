"""What the adapters for Trainer and Lightning share: calling `make`, seeding and pooling."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import random
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from redpoll import _calls, _secret_seed
from redpoll._app import App, Context
from redpoll._errors import BadValue

Make = Callable[[Context], Any]

# The entry of `ctx.state` that an adapter owns, and its version. The other entries are the user's.
_STATE_KEY, _STATE_VERSION = "trainer", 1

# Keys of the config that may be meant as `steps` or `epochs`.
_LIKE_A_LENGTH = re.compile(r"((local|num|n)[-_])?(step|epoch)s?", re.IGNORECASE)

_log = logging.getLogger("redpoll")


def app(make: Make, version: str, name: str | None, **hooks: Callable[..., Any]) -> App:
    """An app with `hooks`, each of which gets `make` as its first argument."""
    if not callable(make):
        raise TypeError(f"app takes a function make(ctx), not {make!r}")
    made = App(version, name=name)
    for role, hook in hooks.items():
        bound = functools.partial(hook, make)
        # A hook's module is pickled by value if a worker can't import it. That must apply to the
        # module of `make`, and not to this one.
        bound.__module__ = getattr(getattr(make, "func", make), "__module__", __name__)
        made._set(role, bound)
    return made


def load_state(ctx: Context, adapter: str) -> Mapping[str, Any]:
    """What `adapter` saved in the client's last round. It is empty before the first."""
    if _STATE_KEY not in ctx.state:
        return {}
    saved = ctx.state[_STATE_KEY]
    if not isinstance(saved, Mapping) or saved.get("adapter") != adapter:
        raise BadValue(
            f"the adapter for {adapter} needs ctx.state[{_STATE_KEY!r}], where other code has "
            "saved something\n  To go on without that state, name the client in --reset-state."
        )
    if saved.get("version") != _STATE_VERSION:
        raise BadValue("a later version of Redpoll has saved this client's optimiser: upgrade")
    return saved


def save_state(ctx: Context, adapter: str, state: Mapping[str, Any]) -> None:
    ctx.state[_STATE_KEY] = {"adapter": adapter, "version": _STATE_VERSION, **state}


class RoundLength(NamedTuple):
    """How long a client trains in a round. Exactly one of the two is set."""

    steps: int | None
    epochs: int | None


def round_length(ctx: Context) -> RoundLength:
    steps, epochs = ctx.config.get("steps"), ctx.config.get("epochs")
    if steps is not None and epochs is not None:
        raise BadValue("the config has both steps and epochs: give only one of them")
    if steps is None and epochs is None and ctx.client is None:
        for name in filter(_LIKE_A_LENGTH.fullmatch, map(str, ctx.config)):
            _log.warning(
                "warning: a round is one epoch. The adapter reads the config's steps or epochs, "
                "and not its %s",
                name,
            )
    for name, count in [("steps", steps), ("epochs", epochs)]:
        is_whole = isinstance(count, int | np.integer) and not isinstance(count, bool)
        if count is not None and not (is_whole and count > 0):
            raise BadValue(f"the config's {name} must be a positive integer, not {count!r}")
    return RoundLength(None, int(epochs or 1)) if steps is None else RoundLength(int(steps), None)


def is_secret(ctx: Context) -> bool:
    """Whether the global generators hold secret entropy, which no known seed may replace."""
    return _secret_seed.is_needed and ctx.client is not None


def seed_all(seed: int) -> None:
    import torch

    random.seed(seed)
    np.random.seed(seed)
    _calls.seed_torch(torch, seed)


def seed_for_training(ctx: Context) -> None:
    """Replaces whatever `make` and the framework have seeded the global generators with."""
    if is_secret(ctx):
        _secret_seed.fill()
    else:
        seed_all(ctx.seed)


def shared_seed(ctx: Context) -> int:
    """`ctx.seed`, or else a secret seed. All processes of the client get the same one."""
    return int(from_each_process(secrets.randbits(32))[0]) if is_secret(ctx) else ctx.seed


def call_make(make: Make, ctx: Context) -> Any:
    """Calls `make` under the run's seed, so that frozen weights and splits never vary."""

    def seeded(ctx: Context) -> Any:
        if not is_secret(ctx):
            seed_all(ctx.run_seed % 2**32)
        return make(ctx)

    if ctx.index is not None:
        return seeded(ctx)
    try:
        return seeded(ctx)
    except Exception as error:
        # In a simulation, `make` commonly picks its part of the data with `ctx.index`.
        with contextlib.suppress(Exception):
            return seeded(dataclasses.replace(ctx, client=ctx.client or "0", index=0))
        if ctx.client is None:
            error.add_note(
                "The coordinator calls make(ctx) too, for the first model and for the export. "
                "There ctx.client and ctx.index are None, and no site's data or --set is at hand: "
                "leave the data out if ctx.is_coordinator."
            )
        raise


def process_count() -> int:
    """How many processes this client is: more than one under `--processes`."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def from_each_process(value: Any) -> list[Any]:
    """The `value` of each of the client's processes, by rank. All of them must call this."""
    if process_count() == 1:
        return [value]
    import torch

    values = [None] * process_count()
    torch.distributed.all_gather_object(values, value)
    return values


def pooled(samples: int, metrics: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """The samples of all the client's processes, and the means of their metrics."""
    parts = [part for part in from_each_process((samples, dict(metrics))) if part[0]]
    means = dict(metrics)
    for name in metrics:
        found = [(count, theirs[name]) for count, theirs in parts if name in theirs]
        if len({value for _, value in found}) > 1:
            means[name] = sum(n * value for n, value in found) / sum(n for n, _ in found)
    return sum(count for count, _ in parts), means


def check_device(found: Any, ctx: Context, advice: str) -> None:
    """Refuses a trainer on another device than the user has asked Redpoll for."""
    kind, _, index = ctx.device.partition(":")
    if kind == "cpu" or ctx.client is None:
        return
    if found.type != kind or (index and process_count() == 1 and int(index) != (found.index or 0)):
        raise BadValue(f"ctx.device is {ctx.device}, but make's trainer is on {found}: {advice}")


@functools.cache
def warn_of_ended_schedule(limit: str) -> None:
    _log.warning(
        "warning: training has gone past the trainer's %s, for which the learning rate's schedule "
        "was made, so the rate may now be 0. Set that limit to the length of all rounds together",
        limit,
    )


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while. The owner may be in `ctx.cache`, which clients share."""
    had_it, before = name in vars(owner), vars(owner).get(name)
    # A DataLoader refuses an ordinary assignment.
    assign: Any = setattr if isinstance(owner, type) else object.__setattr__
    assign(owner, name, value)
    try:
        yield
    finally:
        if had_it:
            assign(owner, name, before)
        else:
            delattr(owner, name)


@contextlib.contextmanager
def environment_restored(*names: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _OldTrainers:
    """Frees the trainers of earlier calls, whose reference cycles hold weights and data.

    With these frameworks imported, a collection takes longer than a small model's whole round. So
    `free` collects only when there is much to free, or when the last collection is long past.
    """

    _MOST_BYTES, _MOST_SECONDS = 128 << 20, 20.0

    def __init__(self) -> None:
        self._bytes, self._since = 0, time.monotonic()

    def add(self, module: Any) -> None:
        import torch

        sized = (x for x in module.parameters() if not torch.nn.parameter.is_lazy(x))
        self._bytes += sum(x.nbytes for x in sized)

    def free(self) -> None:
        is_due = self._bytes and time.monotonic() - self._since > self._MOST_SECONDS
        if is_due or self._bytes > self._MOST_BYTES:
            gc.collect()
            self._bytes, self._since = 0, time.monotonic()


old_trainers = _OldTrainers()
