"""Records the run's answers to a ServerApp, so that a new process can resume the ServerApp.

A resume runs the ServerApp again, and gives it the same answers in place of calling clients. Where
a loop's state can be saved, that snapshot takes the place of the answers to the loop's rounds.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from redpoll._errors import CannotResume
from redpoll.compat import _flower_messages as messages
from redpoll.compat._flower_calls import Digests
from redpoll.compat._flower_grid import Outgoing
from redpoll.compat._flower_snapshot import LoopState
from redpoll.compat._flower_thread import Request, ServerThread

# The journal is held in memory, and written with each round.
_MOST_BYTES = 256 << 20
_ANEW = "\n  To start anew, choose another --out."


def key_of(request: Request, digests: Digests) -> Any:
    """What a replayed `send` must match: the nodes and types, and a digest of the contents."""
    if request.kind != "send":
        return None
    outgoing: list[Outgoing] = request.value
    return [(it.node, it.type) for it in outgoing], digests.of([it.content for it in outgoing])


class Journal:
    def __init__(self, thread: ServerThread, project: Path, warn: Callable[[str], None]) -> None:
        self._thread, self._project, self._warn = thread, project, warn
        # Each request's kind, key and answer; None once there were too many to keep.
        self._entries: list[tuple[str, Any, Any]] | None = []
        self._sizes: list[int] = []
        # For each loop, by the id of its state: that state's objects, and the loop's entry.
        self._loops: dict[int, tuple[LoopState, int]] = {}
        # What snapshots leave out, since the answers were too many.
        self._left_out: list[str] = []

    def add(self, kind: str, key: Any, answer: Any) -> None:
        if self._entries is not None:
            self._entries.append((kind, key, answer))
            self._sizes.append(_size(answer))

    def enter_loop(self, state: dict[str, Any]) -> LoopState:
        loop = LoopState(state, self._project)
        self._loops[id(state)] = loop, len(self._sizes)
        return loop

    def checkpoint(self, state: dict[str, Any]) -> None:
        """Replaces the entries of this loop's rounds with a snapshot, if that loses nothing.

        Once the entries pass `_MOST_BYTES`, they are replaced even if that loses something.
        """
        loop, at = self._loops[id(state)]
        must = bool(self._left_out) or sum(self._sizes) > _MOST_BYTES
        if self._entries is None or (loop.opaque and not must):
            return
        snapshot, left_out = loop.snapshot()
        if left_out and not must:
            return
        if new := [path for path in (*left_out, *loop.opaque) if path not in self._left_out]:
            self._left_out += new
            self._warn(
                f"the clients' replies are too large to keep, and {_listed(new)} can't be saved: "
                "a resumed run will have lost what its rounds have changed there"
            )
        del self._entries[at:], self._sizes[at:]
        self.add("loop", None, (snapshot, self._thread.random_state))

    def saved(self) -> dict[str, Any]:
        """What to commit with a round."""
        # A snapshot is never too large, since it does not grow with the rounds.
        sizes = zip(self._entries or (), self._sizes, strict=False)
        if sum(size for (kind, _, _), size in sizes if kind == "send") > _MOST_BYTES:
            self._entries, self._sizes = None, []
            self._warn(
                f"this run can no longer be resumed: the replies to the ServerApp's own loop have "
                f"passed {_MOST_BYTES >> 20} MiB, and a resume would need them all. A strategy "
                "that keeps Flower's own `start` has no such limit"
            )
        has_ended = self._thread.request is None
        return {"entries": self._entries, "left out": self._left_out, "has ended": has_ended}

    def replay(self, saved: dict[str, Any], before_answer: Callable[[str, Any], None]) -> None:
        """Takes the ServerApp to the end of the round with which `saved` was committed."""
        if (entries := saved["entries"]) is None:
            raise CannotResume(
                "the run can't be resumed: the replies to the ServerApp's own loop were too large "
                "to keep\n  To train on, give its model.safetensors as --model, with another --out."
            )
        if left_out := saved["left out"]:
            self._left_out = left_out
            self._warn(f"what earlier rounds have changed in {_listed(left_out)} is lost")
        for index, (kind, key, answer) in enumerate(entries):
            request = self._next_request()
            # With more --rounds, the ServerApp's loop goes on where it had ended.
            goes_on = request is not None and request.kind in {"round", "nodes"} - {kind}
            if goes_on and saved["has ended"] and _is_epilogue(entries[index:]):
                return
            now: Any = None if request is None else key_of(request, Digests())
            if request is None or request.kind != kind or (key and key[0] != now[0]):
                raise CannotResume(
                    "the run can't be resumed: the ServerApp does not send to the same nodes as "
                    "in the committed rounds. Its code or config has changed, or it "
                    f"draws from an unseeded generator{_ANEW}"
                )
            if key and key[1] != now[1]:
                self._warn(
                    "the ServerApp would now send other contents in the committed rounds, and "
                    "goes on from the replies that it got then. Its code, config or --rounds has "
                    "changed, or its messages follow from the time or from chance"
                )
            if kind == "loop":
                self._restore(self.enter_loop(request.value), answer)
            self.add(kind, key, answer)
            before_answer(kind, answer)
            self._thread.answer(answer)
        self._next_request()

    def _next_request(self) -> Request | None:
        while (request := self._thread.request) is not None and request.kind == "checkpoint":
            self._thread.answer()
        return request

    def _restore(self, loop: LoopState, saved: Any) -> None:
        if saved is None:
            return
        snapshot, self._thread.random_state = saved
        try:
            overruled = loop.restore(snapshot)
        except KeyError as path:
            why = f"the ServerApp no longer has {path}, which its rounds have changed"
            raise CannotResume(f"the run can't be resumed: {why}{_ANEW}") from None
        if other := loop.other_arrays(snapshot):
            self._warn(f"the ServerApp's {_listed(other)} has other values than in earlier rounds")
        if overruled:
            self._warn(
                f"the run keeps the {_listed(overruled)} that its rounds have made, although the "
                "ServerApp now starts with another"
            )


def _is_epilogue(entries: list[tuple[str, Any, Any]]) -> bool:
    """Whether `entries` start no round and train nobody, as in the code after the loop."""
    types = (kind for _, key, _ in entries if key for _, kind in key[0])
    is_one_round = all(kind != "round" for kind, _, _ in entries)
    return is_one_round and all(messages.query_for(kind) is not None for kind in types)


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes | str) else 8


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
    return ", ".join(path.partition("#")[0] for path in paths[:8]) + more
