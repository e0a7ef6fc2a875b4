"""`ctx.private`, through which `train` protects single records."""

from typing import Any

from redpoll import _checks, _native


class Private:
    """DP-SGD, which protects single records. The `train` hook gets this object as `ctx.private`.

    The noise and the batches are drawn from the site's secret key, and the steps are recorded in
    the site's privacy ledger.
    """

    def __init__(self, native: _native.PrivateTraining | None = None) -> None:
        # A context that a test has made has a key of its own, and no ledger.
        self._native = _native.PrivateTraining() if native is None else native
        self._modules: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A context can be pickled, and its copy then has no secret.
        return type(None), ()

    def opacus(
        self,
        module: Any,
        optimizer: Any,
        loader: Any,
        *,
        clip: float,
        noise: float,
        records: int,
        batch_first: bool = True,
        loss_reduction: str = "mean",
    ) -> tuple[Any, Any, Any]:
        """Returns `(module, optimizer, loader)` for DP-SGD, as Opacus's `make_private` does.

        They are for this call of `train` only. Each record is in a batch with the probability
        `loader.batch_size / records`, and an epoch has `ceil(records / loader.batch_size)` batches.
        Take an optimiser step on every batch, even an empty one.

        Args:
            clip: The norm to which each record's gradient is clipped.
            noise: The noise multiplier, as `redpoll.privacy.noise` returns it.
            records: About how many records the site has. This number is public, and is used as the
                update's samples. Never take it from the data set's length.
        """
        from redpoll import _opacus

        clip, noise = _checks.number("clip", clip), _checks.number("noise", noise)
        records, batch = _checks.count("records", records, least=1), _opacus.batch_size(loader)
        steps = self._native.start(clip, noise, records, batch)
        wrapped = _opacus.private_module(module, optimizer, batch_first, loss_reduction)
        self._modules.append(wrapped)
        return (
            wrapped,
            _opacus.PrivateOptimizer(
                optimizer,
                steps,
                noise_multiplier=noise,
                max_grad_norm=clip,
                expected_batch_size=min(batch, records),
                loss_reduction=loss_reduction,
            ),
            _opacus.private_loader(loader, steps, batch_first),
        )

    def _end(self) -> None:
        """Removes Opacus's hooks, since the next call may wrap the same module from `ctx.cache`."""
        while self._modules:
            self._modules.pop().to_standard_module()
