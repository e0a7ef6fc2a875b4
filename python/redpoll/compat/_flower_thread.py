"""Runs a ServerApp on its own thread, in turns with the run, so that it can pause anywhere.

Only one of the two works at any time. The ServerApp has its own stream of the global random
generators, which is put in place for each of its turns.
"""

import contextlib
import queue
import random
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from redpoll import _calls
from redpoll._app import Context
from redpoll._errors import BadValue

RequestKind = Literal["round", "first model", "nodes", "send", "loop", "checkpoint"]


@dataclass
class Request:
    """What the ServerApp has paused for."""

    kind: RequestKind
    value: Any = None


class _Stop(BaseException):
    """Ends the ServerApp where it has paused."""


class ServerThread:
    def __init__(
        self, seed: int, patches: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        """`patches` gives the changes to Flower that hold during each of the ServerApp's turns."""
        self.request: Request | None = None
        """None once the ServerApp has ended."""
        self._seed, self._patches, self._turns = seed, patches, 0
        self._generators: dict[str, Any] = {}
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[Request | BaseException | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def start(self, load: Callable[[], Callable[[], None]]) -> None:
        """Runs the function that `load` gives, up to its first request."""

        def first_turn() -> None:
            self._thread = threading.Thread(
                target=self._run, args=(load(),), name="ServerApp", daemon=True
            )
            self._wait_after(self._thread.start)

        self._seeded(first_turn)

    def answer(self, value: Any = None) -> None:
        """Lets the ServerApp go on to its next request, and raises what it raises."""
        self._seeded(lambda: self._wait_after(lambda: self._answers.put(value)))

    def stop(self) -> None:
        """Ends a ServerApp that has paused. Its `finally` blocks run."""
        if self.request is not None:
            self._is_stopped = True
            self.answer()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def ask(self, kind: RequestKind, value: Any = None) -> Any:
        """Pauses the ServerApp, which calls this, until the run answers."""
        if not self.is_current():
            raise BadValue(
                "the ServerApp uses the Grid from a second thread, so that its messages have no "
                "fixed order: give them all to one send_and_receive"
            )
        answer = None
        if not self._is_stopped:
            self._requests.put(Request(kind, value))
            answer = self._answers.get()
        if self._is_stopped:
            raise _Stop
        return answer

    @property
    def random_state(self) -> tuple[int, dict[str, Any]]:
        """Where the ServerApp's random streams stand, as plain values."""
        return self._turns, self._generators

    @random_state.setter
    def random_state(self, state: tuple[int, dict[str, Any]]) -> None:
        self._turns, self._generators = state

    def _run(self, function: Callable[[], None]) -> None:
        outcome: BaseException | None = None
        try:
            function()
        except _Stop:
            pass
        except SystemExit as end:
            outcome = end if end.code else None
        except BaseException as error:
            outcome = error
        self._requests.put(outcome)

    def _wait_after(self, wake: Callable[[], None]) -> None:
        self.request = None
        with self._patches():
            wake()
            outcome = self._requests.get()
        if isinstance(outcome, BaseException):
            raise outcome
        self.request = outcome

    def _seeded(self, turn: Callable[[], None]) -> None:
        def hook(_: Context) -> None:
            _set_generators(self._generators)
            turn()
            self._generators = _generators()

        # The seed counts for the generators that have no saved state, such as a GPU's.
        seed = (self._seed + self._turns) % 2**32
        self._turns += 1
        _calls.call(hook, (), Context(seed=seed), None)


def _generators() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
    return states


def _set_generators(states: dict[str, Any]) -> None:
    if states:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
    if "torch" in states:
        import torch

        torch.set_rng_state(torch.tensor(states["torch"]))
