"""The `state` that Dask's callbacks read. It mirrors the schedule, and decides nothing."""

import bisect
from collections.abc import MutableMapping
from typing import Any


class State:
    def __init__(
        self, steps: list[tuple[Any, list[int], bool]], cache: MutableMapping[Any, Any]
    ) -> None:
        self._keys = keys = [key for key, _, _ in steps]
        self._rank = {key: -step for step, key in enumerate(keys)}
        dependents: dict[Any, set[Any]] = {key: set() for key in keys}
        waiting, ready = {}, []
        for key, inputs, is_data in reversed(steps):
            for input in inputs:
                dependents[keys[input]].add(key)
            if lacking := {keys[input] for input in inputs if not steps[input][2]}:
                waiting[key] = lacking
            elif not is_data:
                ready.append(key)
        self.shown: dict[str, Any] = {
            "dependencies": {key: {keys[input] for input in inputs} for key, inputs, _ in steps},
            "dependents": dependents,
            "waiting": waiting,
            "waiting_data": {key: set(readers) for key, readers in dependents.items()},
            "cache": cache,
            # The next to run is last.
            "ready": ready,
            "running": set(),
            "finished": set(),
            "released": set(),
        }

    def reorder(self, ranks: list[int]) -> None:
        """Follows a new plan, which gives each step a rank."""
        self._rank = {key: -rank for key, rank in zip(self._keys, ranks, strict=True)}
        self.shown["ready"].sort(key=self._rank.__getitem__)

    def start(self, step: int) -> None:
        self.shown["running"].add(self._keys[step])
        self.shown["ready"].pop()

    def finish(self, step: int, released: list[Any]) -> None:
        key, shown = self._keys[step], self.shown
        for reader in shown["dependents"][key]:
            shown["waiting"][reader].remove(key)
            if not shown["waiting"][reader]:
                bisect.insort(shown["ready"], reader, key=self._rank.__getitem__)
                del shown["waiting"][reader]
        for input in shown["dependencies"][key]:
            shown["waiting_data"][input].remove(key)
        for input in released:
            del shown["waiting_data"][input]
        shown["released"].update(released)
        shown["finished"].add(key)
        shown["running"].remove(key)
