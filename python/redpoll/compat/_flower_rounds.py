"""The round hook that lets a ServerApp's own code run each round."""

import logging
import math
from typing import Any

from redpoll._errors import BadValue
from redpoll._server import Server
from redpoll.compat import _flower_messages as messages
from redpoll.compat import _flower_plan
from redpoll.compat import _flower_records as records
from redpoll.compat._flower_calls import Digests, Sender
from redpoll.compat._flower_grid import Outgoing
from redpoll.compat._flower_journal import Journal, key_of
from redpoll.compat._flower_program import ServerProgram
from redpoll.compat._flower_thread import Request

# The entry of `server.state`, and the version of its form.
_STATE, _VERSION = "flower", 1

_log = logging.getLogger("redpoll")


class OwnRounds:
    def __init__(self, program: ServerProgram, queries: set[str], has_rounds_entry: bool) -> None:
        """`has_rounds_entry` says that `num-server-rounds` follows `--rounds`."""
        self.is_built_in = False
        """Whether the run's folder was trained with the built-in round, which it then keeps."""
        self.tested: dict[str, float] = {}
        """What the ServerApp's own test has given in this round."""
        self.init_model: Any = None
        """What `init` has given. Any other first model is from `--model`."""
        self.clients_model: Any = None
        """In the older style, the model of a client that `init` has made."""
        self._program, self._thread = program, program.thread
        self._has_rounds_entry = has_rounds_entry
        self._strategy = _flower_plan.unwrapped(program.reading.strategy)
        self._sampling = _flower_plan.train_sampling(self._strategy)
        weight = getattr(self._strategy, "weighted_by_key", "num-examples")
        rounds = program.rounds if has_rounds_entry else None
        self._sender = Sender(queries, weight, rounds, self._warn)
        self._journal = Journal(self._thread, program.project, self._warn)
        self._warnings: set[str] = set()
        self._given_model: Any = None
        self._picked: int | None = None
        self._has_begun = self._has_trained = False

    def run_round(self, model: Any, server: Server) -> Any:
        try:
            if not self._has_begun:
                self._has_begun = True
                self._begin(model, server)
            if self.is_built_in:
                return server.train(model).aggregate()
            return self._run_own_round(model, server)
        except BaseException:
            self._thread.stop()
            raise

    def _begin(self, model: Any, server: Server) -> None:
        if server.round > 1:
            self._resume(server)
        # Rounds of queries may come before the strategy that takes the first model.
        is_first = not (self.is_built_in or self._program.has_first_model or self._has_trained)
        if is_first and _contents(model) != _contents(self.init_model):
            self._given_model = model

    def _resume(self, server: Server) -> None:
        saved = server.state.get(_STATE, {})
        if saved.get("version", _VERSION) != _VERSION:
            raise BadValue("a later version of Redpoll has saved this run's rounds: upgrade")
        if saved.get("round") != server.round - 1:
            self.is_built_in = True
            self._thread.stop()
            server.state.pop(_STATE, None)
            name = _flower_plan.name_of(self._program.reading)
            return self._warn(
                f"the run in this folder has had Redpoll's built-in round and keeps it, so the "
                f"ServerApp's {name} does not run. To start anew, choose another --out"
            )
        self._picked, self._has_trained = saved["picked"], saved["has trained"]
        self._journal.replay(saved, self._apply)
        self._program.arrays, self._program.metrics = None, {}
        if self._thread.request is None:
            raise BadValue(f"the ServerApp has ended with round {saved['round']}, and has no more")

    def _run_own_round(self, model: Any, server: Server) -> Any:
        program, is_last = self._program, server.round >= self._program.rounds
        has_begun = False
        while (request := self._thread.request) is not None:
            if request.kind == "round" and has_begun:
                if not (is_last and self._has_rounds_entry):
                    break
                # More --rounds would only lengthen the ServerApp's loop, so the rest runs now.
                self._warn(
                    f"the ServerApp has more steps than rounds: round {server.round} has the rest"
                )
            has_begun |= request.kind == "round"
            if request.kind == "checkpoint":
                self._journal.checkpoint(request.value)
                self._thread.answer()
                continue
            digests = Digests()
            key, answer = key_of(request, digests), self._answer(request, server, digests)
            self._journal.add(request.kind, key, answer)
            self._apply(request.kind, answer)
            self._thread.answer(answer)
        self._log_metrics(server)
        if self._sampling is not None and self._sampling[0] > 0 and not self._has_trained:
            self._warn(
                "the ServerApp's strategy has had no client train: are there enough --clients?"
            )
        if program.arrays is not None:
            model, program.arrays = records.model_of(program.arrays), None
        if request is None:
            self._end(server)
        elif is_last:
            self._warn(
                f"the ServerApp has not ended with round {server.round}, so the code after its "
                "loop has not run: raise --rounds"
            )
        progress = {"round": server.round, "picked": self._picked, "has trained": self._has_trained}
        server.state = {_STATE: {"version": _VERSION, **progress, **self._journal.saved()}}
        return model

    def _answer(self, request: Request, server: Server, digests: Digests) -> Any:
        if request.kind == "round":
            return self._count_to_pick(server)
        if request.kind == "nodes":
            return [messages.node_id(name) for name in server.clients]
        if request.kind == "first model":
            given, self._given_model = self._given_model, None
            if given is None and request.value is None:
                given = self.clients_model
            return request.value if given is None else records.encode(records.to_record(given))
        if request.kind == "loop":
            self._journal.enter_loop(request.value)
            return None
        self._check_sending(request.value)
        return self._sender.send(server, request.value, digests)

    def _count_to_pick(self, server: Server) -> int | None:
        """The count that the run's fraction picks, once it has differed from the strategy's."""
        clients, picked = len(server.clients), len(server.pick())
        if self._sampling is None:
            if picked != clients:
                self._warn("--fraction does not apply: the ServerApp picks its nodes itself")
            return None
        fraction, least = self._sampling
        own = min(max(math.floor(fraction * clients), least, 1), clients) if fraction else clients
        self._picked = picked if picked != own or self._picked is not None else None
        return self._picked

    def _apply(self, kind: str, answer: Any) -> None:
        if kind == "round" and answer is not None:
            _flower_plan.set_train_count(self._strategy, answer)

    def _check_sending(self, outgoing: list[Outgoing]) -> None:
        trains = sum(messages.query_for(message.type) is None for message in outgoing)
        self._has_trained |= trains > 0
        if trains and self._picked not in (None, trains):
            self._warn("the run's --fraction does not apply: the strategy picks its nodes itself")
        timeout = self._program.grid.timeout
        if self._program.reading.strategy is None and timeout not in (
            None,
            _flower_plan.DEFAULT_TIMEOUT,
        ):
            self._warn(
                f"the ServerApp's timeout of {timeout} s does not apply, but --deadline does"
            )

    def _log_metrics(self, server: Server) -> None:
        metrics, self._program.metrics = self._program.metrics, {}
        self.tested = metrics.pop("test", {})
        for phase, numbers in metrics.items():
            for name, number in numbers.items():
                try:
                    server.log(f"{phase}.{name}", number)
                except BadValue as why:
                    self._warn(f"the history lacks some of the strategy's {phase} metrics: {why}")
                    break

    def _end(self, server: Server) -> None:
        can_go_on = self._has_rounds_entry or self._program.reading.follows_rounds
        if server.round < self._program.rounds:
            self._warn(f"the ServerApp has ended with round {server.round}, and so does the run")
        if server.round < self._program.rounds or not can_go_on:
            server.stop()
        if self._given_model is not None:
            self._warn("--model is not used, since the ServerApp starts no strategy")
        if self._has_trained and not self._program.has_new_model:
            self._warn(
                "the ServerApp has trained with no strategy, so --out does not have its model"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning("warning: %s", message)


def _contents(model: Any) -> Any:
    """A model in a form that == compares."""
    if model is None or isinstance(model, bytes):
        return model
    return {k: (str(x.dtype), x.shape, x.tobytes()) for k, x in records.named(model).items()}
