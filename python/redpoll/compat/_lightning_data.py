"""Lets an epoch of Lightning's training data span rounds, in one order and without repeats."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from redpoll.compat import _adapter


class DataPosition:
    """A client's position in its epoch. Lightning would restart the epoch, in a new order."""

    def __init__(self, saved: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
        self.batches_in_epoch: int = saved.get("batches_in_epoch", 0)
        self.seed: int | None = saved.get("seed")
        # The state of each generator that shuffles, as it was when the current epoch began.
        self._states: list[Any] = saved.get("generators", [])
        self._generators: list[Any] = []
        self._skipping: _SkipOnce | None = None
        self._undo = undo

    def attach(self, loaders: list[Any], epoch: int, seed: int, is_first: bool) -> None:
        """Takes over the shuffling of new loaders, before Lightning iterates over them."""
        import torch
        from torch.utils.data import DataLoader, DistributedSampler

        self.seed = seed if self.seed is None else self.seed
        self._generators = []
        for index, loader in enumerate(loaders):
            batches = getattr(loader, "batch_sampler", None)
            sampler: Any = getattr(batches, "sampler", getattr(loader, "sampler", None))
            # With `batch_size=None`, the loader's sampler may be one of batches.
            sampler = getattr(sampler, "sampler", sampler)
            if isinstance(sampler, DistributedSampler) and sampler.seed == 0:
                self._replace(sampler, "seed", self.seed)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if getattr(sampler, "generator", True) is None:
                own = torch.Generator().manual_seed(self.seed + epoch * len(loaders) + index)
                self._replace(sampler, "generator", own)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                self._generators.append(generator)
        if not is_first:
            return
        if len(self._states) == len(self._generators):
            for generator, state in zip(self._generators, self._states, strict=True):
                generator.set_state(state)
        self.note_epoch_start()
        loader = loaders[0]
        is_plain = len(loaders) == 1 and type(loader).__iter__ is DataLoader.__iter__
        if is_plain and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            # Skipping indices loads no samples.
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._replace(loader, "_iterator", None)
            if self.batches_in_epoch:
                self._skipping = _SkipOnce(getattr(loader, name), self.batches_in_epoch)
                self._replace(loader, name, self._skipping)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(_adapter.replaced(owner, name, value))

    def note_epoch_start(self) -> None:
        self._states = [generator.get_state() for generator in self._generators]

    def skip_done_batches(self, fetcher: Any) -> None:
        """Moves Lightning's new iterator to where the last round stopped."""
        if self._skipping is None:
            for _ in itertools.islice(iter(lambda: next(fetcher), None), self.batches_in_epoch):
                pass
        else:
            fetcher.fetched += self.batches_in_epoch
        is_spent = fetcher.done or (fetcher.length or float("inf")) <= self.batches_in_epoch
        if self.batches_in_epoch and is_spent:
            # The data has shrunk since the last round.
            self.batches_in_epoch = 0
            if self._skipping is not None:
                self._skipping.count = 0
            iter(fetcher)

    def save(self) -> dict[str, Any]:
        if not self.batches_in_epoch:
            self.note_epoch_start()
        return {
            "batches_in_epoch": self.batches_in_epoch,
            "seed": self.seed,
            "generators": self._states,
        }


class _SkipOnce:
    """A sampler whose first pass leaves out `count` items."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.whole_sampler, self.count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers makes an iterator that it never uses, so this must stay lazy.
        count, self.count = self.count, 0
        yield from itertools.islice(self.whole_sampler, count, None)

    def __len__(self) -> int:
        return len(self.whole_sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole_sampler, name)
