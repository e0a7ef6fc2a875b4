"""The `Grid` that a ServerApp gets, which hands its messages over to the run."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from redpoll._errors import BadValue
from redpoll.compat import _flower_records as records
from redpoll.compat._flower_thread import ServerThread

# A ServerApp that has slept this many seconds between calls of `get_node_ids` is waiting for nodes.
_LONGEST_WAIT = 3.0
_SHORTEST_SLEEP = 0.05


@dataclass
class Outgoing:
    """A message as it was when it was sent."""

    node: int
    type: str
    group: str
    content: dict[str, Any]


def too_few_nodes(count: int) -> BadValue:
    return BadValue(
        f"the ServerApp waits for more nodes than the run's {count}, and none can join during a "
        "round: raise --clients, or lower its minimum, such as min_available_nodes"
    )


class RunGrid(Grid):  # type: ignore[misc]
    def __init__(self, thread: ServerThread, on_use: Callable[[], None]) -> None:
        self.counts_rounds = True
        """Whether the Grid decides where a round ends, as it does until a strategy starts."""
        self.timeout: float | None = None
        """The timeout of the latest `send_and_receive`."""
        self._thread, self._on_use = thread, on_use
        self._nodes: list[int] = []
        self._count = 0
        self._pushed: dict[str, tuple[Message, Outgoing]] = {}
        self._replies: dict[str, Message] = {}
        # The nodes and groups that each line of the ServerApp has sent to in this round.
        self._sent: dict[Any, tuple[set[int], set[str]]] = {}
        self._looks = 0
        self._looks_at_send: dict[Any, int] = {}
        # The last `get_node_ids`: its call stack, the idle time then, and the sleeps before it.
        self._last_look: tuple[Any, float, list[float]] = (None, 0.0, [])

    def set_run(self, run: Any) -> None:
        raise BadValue("the ServerApp can't move its Grid to another run")

    @property
    def run(self) -> Any:
        from flwr.supercore.run import Run

        return Run.create_empty(1)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        # Flower's older style has a thread that only watches the nodes.
        if self._thread.is_current():
            self._on_use()
            self._nodes = self._thread.ask("nodes")
            self._looks += 1
            self._refuse_to_wait()
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queues the messages until the next pull, so that separate pushes run side by side."""
        self._on_use()
        messages = list(messages)
        for message in messages:
            if not isinstance(message, Message):
                raise BadValue(f"the Grid sends Messages, and was given {type(message).__name__}")
        if self.counts_rounds and messages:
            self._end_round_if_repeated(messages)
        self._last_look, ids = (None, 0.0, []), []
        for message in messages:
            self._count += 1
            ids.append(str(self._count))
            to = message.metadata
            # Flower's own grids set it this way too.
            vars(to)["_message_id"] = ids[-1]
            content = records.encode_all(message.content)
            outgoing = Outgoing(to.dst_node_id, to.message_type, to.group_id, content)
            self._pushed[ids[-1]] = message, outgoing
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self.flush()
        wanted = set(message_ids)
        return [self._replies.pop(key) for key in list(self._replies) if key in wanted]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        self.timeout = timeout
        return self.pull_messages(self.push_messages(messages))

    def flush(self) -> None:
        """Sends what has been pushed."""
        pushed, self._pushed = list(self._pushed.items()), {}
        if not pushed:
            return
        for index, reply in self._thread.ask("send", [outgoing for _, (_, outgoing) in pushed]):
            key, (message, _) = pushed[index]
            body = records.decode_all(reply) if isinstance(reply, dict) else Error(*reply)
            self._replies[key] = Message(body, reply_to=message)

    def _end_round_if_repeated(self, messages: list[Message]) -> None:
        """A round ends when the ServerApp's loop comes back to a line that has sent in it.

        A line that only goes on to further nodes is an inner loop.
        """
        line = _stack()
        nodes = {message.metadata.dst_node_id for message in messages}
        groups = {message.metadata.group_id for message in messages}
        if line in self._sent:
            earlier_nodes, earlier_groups = self._sent[line]
            has_looked = self._looks_at_send[line] != self._looks
            if nodes & earlier_nodes or groups != earlier_groups or has_looked:
                self.flush()
                self._thread.ask("round")
                self._sent.clear()
        self._sent[line] = nodes | self._sent.get(line, (set(),))[0], groups
        self._looks_at_send[line] = self._looks

    def _refuse_to_wait(self) -> None:
        line, idle = _stack(), time.monotonic() - time.thread_time()
        last_line, last_idle, sleeps = self._last_look
        has_slept = line == last_line and idle - last_idle >= _SHORTEST_SLEEP
        sleeps = [*sleeps, idle - last_idle] if has_slept else []
        self._last_look = line, idle, sleeps
        if len(sleeps) >= 3 and sum(sleeps) >= _LONGEST_WAIT:
            raise too_few_nodes(len(self._nodes))


def _stack() -> tuple[Any, ...]:
    """The file and line of every frame. One helper function may send for several steps."""
    frame: FrameType | None = sys._getframe()
    places = []
    while frame is not None:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(places)
