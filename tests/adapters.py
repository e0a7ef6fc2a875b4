"""What the tests of the adapters for Trainer and Lightning share."""

import redpoll
import torch
from redpoll import _calls, _secret_seed


def played(app, rounds, clients=1, workers=0, **settings):
    """The rounds of a simulation."""
    runner = settings.pop("runner", None) or redpoll.LocalRunner(workers=workers)
    return list(redpoll.Run(app, clients=clients, runner=runner, **settings).rounds(rounds))


def alone(train):
    """Calls `train` with the one thread that a simulated client has."""
    return _calls.call(lambda ctx: train(), (), redpoll.Context(), 1)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def assert_differ(a, b):
    assert a.keys() == b.keys() and not all(torch.equal(a[name], b[name]) for name in a)


def called(app, hook, *arguments, **fields):
    """Calls a hook as a client's first round would."""
    ctx = redpoll.Context(**{"client": "0", "index": 0, "round": 1, **fields})
    return app._hooks[hook](*arguments, ctx)


def first_model(app):
    return called(app, "init", client=None, index=None, round=0)


def trained_secretly(app, model, monkeypatch, **fields):
    """The update of a worker that has `--secret-seed`."""
    monkeypatch.setattr(_secret_seed, "is_needed", True)
    ctx = redpoll.Context(client="0", index=0, round=1, **fields)
    return _calls.call(app._hooks["train"], (model,), ctx, 1, "secret")
