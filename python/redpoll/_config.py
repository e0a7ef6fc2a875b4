"""A run's config, which is checkpointed when it is assigned to."""

from collections.abc import Callable, Mapping
from typing import Any


class Config(dict[str, Any]):
    """A dict that calls `save` after each change, and undoes the change if `save` raises."""

    def __init__(self, entries: Mapping[str, Any], save: Callable[["Config"], None]) -> None:
        super().__init__(entries)
        self._save = save

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _fill(self, entries: Mapping[str, Any]) -> None:
        entries = dict(entries)
        dict.clear(self)
        dict.update(self, entries)

    def _change(self, change: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = dict(self)
        try:
            result = change(self, *args, **kwargs)
            self._save(self)
        except Exception:
            self._fill(before)
            raise
        return result


def _saving(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._change(getattr(dict, name), *args, **kwargs)


for _name in (
    "__setitem__",
    "__delitem__",
    "__ior__",
    "clear",
    "pop",
    "popitem",
    "setdefault",
    "update",
):
    setattr(Config, _name, _saving(_name))
