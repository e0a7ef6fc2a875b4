"""Mirrors the schedule in the `state` dict that Dask's callbacks read. It decides nothing."""

import bisect
from collections.abc import MutableMapping
from typing import Any


class CallbackState:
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
            if pending := {keys[input] for input in inputs if not steps[input][2]}:
                waiting[key] = pending
            elif not is_data:
                ready.append(key)
        self.fields: dict[str, Any] = {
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
        self.fields["ready"].sort(key=self._rank.__getitem__)

    def start(self, step: int) -> None:
        self.fields["running"].add(self._keys[step])
        self.fields["ready"].pop()

    def finish(self, step: int, released: list[Any]) -> None:
        key, fields = self._keys[step], self.fields
        for reader in fields["dependents"][key]:
            fields["waiting"][reader].remove(key)
            if not fields["waiting"][reader]:
                bisect.insort(fields["ready"], reader, key=self._rank.__getitem__)
                del fields["waiting"][reader]
        for input in fields["dependencies"][key]:
            fields["waiting_data"][input].remove(key)
        for input in released:
            del fields["waiting_data"][input]
        fields["released"].update(released)
        fields["finished"].add(key)
        fields["running"].remove(key)
