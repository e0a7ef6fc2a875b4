"""Opacus's per-record gradients, with Redpoll's batches and its exact noise."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.data_loader import wrap_collate_with_empty
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch.utils.data import DataLoader, IterableDataset

from redpoll import _native
from redpoll._errors import BadValue

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def batch_size(loader: Any) -> int:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a torch DataLoader, not {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        raise BadValue("ctx.private needs a loader with a batch_size, over a data set with indices")
    indices = getattr(loader.sampler, "indices", None)
    if indices is not None or len(loader.sampler) != len(loader.dataset):
        raise BadValue(
            "ctx.private draws from the loader's whole data set, and would ignore its sampler: "
            "give it a Subset"
        )
    return int(loader.batch_size)


def private_module(module: Any, optimizer: Any, batch_first: bool, loss_reduction: str) -> Any:
    own = set(module.parameters())
    if any(p not in own for group in optimizer.param_groups for p in group["params"]):
        raise BadValue("the optimizer has parameters that are not the module's")
    ModuleValidator.validate(module, strict=True)
    # PyTorch gives this warning for every model under Opacus, where the behaviour is intended.
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    wrapped = GradSampleModule(module, batch_first=batch_first, loss_reduction=loss_reduction)
    wrapped.forbid_grad_accumulation()
    return wrapped


class _Batches:
    def __init__(self, steps: _native.PrivateSteps, dataset: Any) -> None:
        self._steps, self._dataset = steps, dataset

    def __len__(self) -> int:
        return self._steps.batches_per_epoch()

    def __iter__(self) -> Iterator[list[int]]:
        return (self._steps.batch(len(self._dataset)) for _ in range(len(self)))


def private_loader(loader: Any, steps: _native.PrivateSteps, batch_first: bool) -> Any:
    collate = wrap_collate_with_empty(collate_fn=loader.collate_fn, batch_first=batch_first)
    # Opacus gives an empty batch the shapes of the first batch that it has collated.
    collate([loader.dataset[0]])
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    batches = _Batches(steps, loader.dataset)
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=collate, **options)


class PrivateOptimizer(DPOptimizer):  # type: ignore[misc]
    """Clips and sums in float64. Rust then rounds the sum once, and adds noise in integers."""

    def __init__(self, optimizer: Any, steps: _native.PrivateSteps, **settings: Any) -> None:
        super().__init__(optimizer, **settings)
        self._steps, self._fixed = steps, (self.noise_multiplier, self.max_grad_norm)
        # The sum so far of a batch that `BatchMemoryManager` has split.
        self._sum: Any = None

    def clip_and_accumulate(self) -> None:
        if (self.noise_multiplier, self.max_grad_norm) != self._fixed:
            raise BadValue("ctx.private can't change its noise or its clip between steps")
        rows = [
            gradients.reshape(len(gradients), p.numel())
            for p, gradients in zip(self.params, self.grad_samples, strict=True)
        ]
        device = rows[0].device
        each = [torch.linalg.vector_norm(r, dim=1, dtype=torch.float64).to(device) for r in rows]
        norms = torch.linalg.vector_norm(torch.stack(each), dim=0)
        # A record whose gradient is not finite counts as zero.
        kept = norms.isfinite()
        factors = self.max_grad_norm / norms[kept].clamp(min=self.max_grad_norm)
        if not kept.all():
            rows = [r[kept.to(r.device)] for r in rows]
        total = torch.cat([(factors.to(r.device) @ r.double()).cpu() for r in rows])
        self._sum = total if self._sum is None else self._sum + total
        for p in self.params:
            # So that a second step can't use the same gradients.
            p.grad_sample = None

    def add_noise(self) -> None:
        total, self._sum = self._sum.detach(), None
        mean = torch.from_numpy(self._steps.step(total.numpy()))
        for p, part in zip(self.params, mean.split([p.numel() for p in self.params]), strict=True):
            p.grad = part.view(p.shape).to(p)

    def scale_grad(self) -> None:
        if self.loss_reduction == "sum":
            for p in self.params:
                p.grad *= self.expected_batch_size
