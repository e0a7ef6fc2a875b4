"""Turns what a LightningModule logs while it trains into a round's metrics."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from redpoll.compat import _adapter
from redpoll.compat._batches import batch_size


def as_numbers(logged: Mapping[str, Any]) -> dict[str, float]:
    """Lightning's metrics, without the second names that it gives to those of steps and epochs."""
    return {
        name: float(value)
        for name, value in logged.items()
        if not (name.endswith(("_step", "_epoch")) and name.rpartition("_")[0] in logged)
    }


class TrainingMetrics:
    """Averages each logged value over the round, and keeps what a plateau scheduler may monitor.

    For the scheduler, it saves each metric's latest value, and the sums of an unfinished epoch.
    """

    def __init__(self, trainer: Any, saved: Mapping[str, Any]) -> None:
        self.samples = 0
        self._trainer = trainer
        self._earlier: dict[str, Any] = saved.get("latest", {})
        by_rank = saved.get("epoch_sums", [])
        is_same_count = len(by_rank) == trainer.world_size
        self._epoch_sums = dict(by_rank[trainer.global_rank]) if is_same_count else {}
        self._logged: defaultdict[str, list[Any]] = defaultdict(lambda: [0.0, 0])
        self._loss = [0.0, 0]
        self._results = trainer.fit_loop.epoch_loop._results
        self._update, self._results.update_metrics = self._results.update_metrics, self._on_log

    def on_train_start(self) -> None:
        self._trainer.callback_metrics.update(self._earlier)

    def on_batch_end(self, output: Any, batch: Any, index: int) -> None:
        trainer = self._trainer
        size = batch_size(batch, trainer.train_dataloader, index)
        self.samples += size
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if loss is not None:
            # Lightning has divided the loss by the count of batches in a step.
            _add(self._loss, loss * trainer.accumulate_grad_batches, size)

    def on_epoch_end(self) -> None:
        self._epoch_sums = {}

    def on_stop_mid_epoch(self) -> None:
        for key, metric in self._results.items():
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset:
                sums = {name: getattr(metric, name).cpu().clone() for name in metric._defaults}
                self._epoch_sums[key] = sums
        # From here on, Lightning gives the values of the epoch so far, not those of the last step.
        self._trainer._logger_connector.epoch_end_reached()
        self._trainer._logger_connector.on_epoch_end()

    def _on_log(self, key: str, value: Any, given_size: int) -> None:
        metric = self._results[key]
        for name, total in self._epoch_sums.pop(key, {}).items():
            setattr(metric, name, total.to(value.device))
        self._update(key, value, given_size)
        if metric.is_tensor and metric.meta.is_mean_reduction:
            # Lightning knows a batch's size only for values that it averages itself.
            batch = self._results.batch
            is_known = metric.meta.on_epoch or batch is None
            trainer = self._trainer
            index = trainer.fit_loop.epoch_loop.batch_idx
            size = given_size if is_known else batch_size(batch, trainer.train_dataloader, index)
            _add(self._logged[metric.meta.name], value, size)

    def of_round(self) -> dict[str, float]:
        latest = self._trainer.callback_metrics
        metrics = as_numbers({k: v for k, v in latest.items() if v is not self._earlier.get(k)})
        means = {"loss": self._loss, **self._logged}
        return metrics | {name: float(total) / n for name, (total, n) in means.items() if n}

    def save(self) -> dict[str, Any]:
        return {
            "latest": dict(self._trainer.callback_metrics),
            "epoch_sums": _adapter.from_each_process(self._epoch_sums),
        }


def _add(mean: list[Any], value: Any, weight: int) -> None:
    # The sum stays a tensor, since reading a number would make a GPU wait.
    mean[0] = mean[0] + value.detach().float() * weight
    mean[1] += weight
