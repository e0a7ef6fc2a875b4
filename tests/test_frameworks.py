"""The templates and examples for Flax, Keras, Trainer and Lightning, and the adapters under DDP."""

import contextlib
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import redpoll
import torch
from adapters import called, played
from fleets import Fleet
from helpers import ROOT, command, history, python, wait_until

pytestmark = pytest.mark.slow

TEMPLATES = ROOT / "crates/redpoll/templates"

# Added to a template. A worker stops in its second round, when it has trained but not answered.
STOPS = """

def stopping(model, ctx, train=app._hooks["train"]):
    import pathlib, time
    update = train(model, ctx)
    if ctx.round == 2 and pathlib.Path("stop").exists():
        pathlib.Path(f"{ctx.client}.stopped").touch()
        time.sleep(300)
    return update

app.train(stopping)
"""

# Each of these loads `folder` with the framework alone, and gives its tensors as `found`.
LOADERS = {
    "flax": """
        import flax
        model = flax.serialization.msgpack_restore(open(f"{folder}/model.msgpack", "rb").read())
        found = flax.traverse_util.flatten_dict(model, sep=".")
    """,
    "keras": """
        import os
        os.environ["KERAS_BACKEND"] = "jax"
        import keras
        net = keras.saving.load_model(f"{folder}/model.keras")
        assert net.optimizer.iterations.numpy() == 0
        found = {weight.path: weight.numpy() for weight in net.weights}
    """,
    "transformers": """
        import peft, transformers
        base = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base")
        net = peft.PeftModel.from_pretrained(base, folder)
        found = peft.get_peft_model_state_dict(net, save_embedding_layers=False)
    """,
    "lightning": """
        import lightning
        from torch import nn

        class Classifier(lightning.LightningModule):
            def __init__(self, lr):
                super().__init__()
                layers = [nn.Linear(20, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 3)]
                self.net = nn.Sequential(*layers)

        found = Classifier.load_from_checkpoint(f"{folder}/model.ckpt").state_dict()
    """,
}
COMPARES = """
        import numpy as np, safetensors.numpy
        expected = safetensors.numpy.load_file(f"{folder}/../model.safetensors")
        assert found.keys() == expected.keys(), (found.keys(), expected.keys())
        assert all(np.array_equal(found[name], expected[name]) for name in found)
"""


def app_in(path):
    return runpy.run_path(str(path))["app"]


def kill_and_resume(name):
    # Starting a process with a framework takes most of the time, and JAX alone starts quickly.
    clients = ["a", "b"] if name == "flax" else ["a"]
    assert "pip install" in command("new", "new", f"--template={name}")
    with Fleet(app=Path("new/app.py").read_text() + STOPS) as fleet:
        app = app_in("app.py")
        rounds = played(app, 3, clients, out="simulated")
        assert rounds[-1].metrics["train.loss"] < rounds[0].metrics["train.loss"]

        Path("stop").touch()
        flags = ["--manager", fleet.start_manager().admin, f"--clients={','.join(clients)}"]
        run = fleet.start("run", "app.py", *flags, "--rounds=3", "--out=out")
        workers = [fleet.worker(it, "--threads=1", f"--dir={it}", waits=False) for it in clients]
        wait_until(lambda: Path("a.stopped").exists() or run.popen.poll() is not None, 200)
        assert len(history("out")) == 1, run.log
        run.kill(), workers[0].kill(), os.remove("stop"), workers[0].start()
        resumed = played(app, 3, clients, out="out", runner=redpoll.FleetRunner(fleet.admin))

    assert [r.number for r in resumed] == [2, 3]
    assert [r.metrics for r in resumed] == [r.metrics for r in rounds[1:]]
    assert len({Path(out, "model.safetensors").read_bytes() for out in ("out", "simulated")}) == 1


# Those that import the same libraries share the process that loads their exports.
@pytest.mark.parametrize("names", [("flax", "keras"), ("transformers", "lightning")], ids="-".join)
def test_templates_are_killed_on_real_workers_and_resume_and_export(names):
    script = """
        import sys
        sys.modules["redpoll"] = None
    """
    for name in names:
        os.mkdir(name)
        with contextlib.chdir(name):
            kill_and_resume(name)
        script += f"\n        folder = '{name}/out/export'{LOADERS[name]}{COMPARES}"
    assert "Warning" not in python(script)


@pytest.mark.parametrize("name", ["keras", "transformers"])
def test_a_template_that_shares_its_network_carries_nothing_between_clients(name):
    app = app_in(TEMPLATES / f"{name}_app.py")
    cache = app._hooks["setup"](redpoll.Context())
    model = called(app, "init", client=None, index=None, cache=cache)
    model = {key: np.asarray(value).copy() for key, value in model.items()}

    def trained(client):
        np.random.seed(1)
        update = called(app, "train", model, client=client, cache=cache)
        return b"".join(np.asarray(value).tobytes() for value in update.model.values())

    first, other, again = map(trained, "aba")
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "settings", "metric"),
    [
        ("flax", {}, "test.accuracy"),
        ("keras", {"strategy": "fedavgm"}, "test.accuracy"),
        ("lightning", {"config": {"steps": 10, "total_steps": 40}}, "evaluate.val_accuracy"),
    ],
)
def test_an_example_learns_the_digits(name, settings, metric, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/frameworks")
    app = app_in(ROOT / f"examples/frameworks/with_{name}.py")
    *_, last = played(app, 4, clients=2, out="out", evaluate_every=4, **settings)
    assert last.metrics[metric] > 0.7 and os.listdir("out/export")


def both_adapters(batch):
    """One app with a model for each adapter, so that its processes start only once."""
    import test_lightning
    import test_transformers
    from torch.utils.data import DataLoader, DistributedSampler

    def loader(rows):
        # Lightning would shuffle the data when it deals it out.
        is_dealt = "RANK" in os.environ
        return DataLoader(
            rows, batch, sampler=DistributedSampler(rows, shuffle=False) if is_dealt else None
        )

    def data():
        made = test_lightning.Data(lambda: loader(test_lightning.rows(12)))
        made.val_dataloader = lambda: loader(test_lightning.rows(4))
        return made

    def trainer(ctx):
        texts = test_transformers.texts
        made = test_transformers.make(
            ctx, lambda: ctx.cache, lambda: texts(12), per_device_train_batch_size=batch
        )

        def loss(outputs, labels, num_items_in_batch):
            # In evaluation it is the batch's mean, as a classifier's is.
            count = num_items_in_batch if ctx.cache.training else None
            return ctx.cache.loss_function(outputs.logits, labels, 64, count)

        made.eval_dataset, made.compute_loss_func = texts(4), loss
        return made

    parts = {
        "trainer": test_transformers.app(trainer),
        "lightning": test_lightning.app(lambda ctx: test_lightning.make(ctx, data=data)),
    }

    def each(hook, model, ctx):
        states, results = ctx.state, {}
        for name, part in parts.items():
            ctx.state = states.setdefault(name, {})
            results[name] = part._hooks[hook](model[name], ctx)
        ctx.state = states
        metrics = {f"{name}.{k}": v for name, it in results.items() for k, v in it.metrics.items()}
        return results, metrics | {f"{name}.samples": it.samples for name, it in results.items()}

    def train(model, ctx):
        updates, metrics = each("train", model, ctx)
        return redpoll.Update({name: it.model for name, it in updates.items()}, 1, metrics)

    app = redpoll.App()
    app.setup(lambda ctx: test_transformers.with_lora(test_transformers.network()))
    app.init(lambda ctx: {name: part._hooks["init"](ctx) for name, part in parts.items()})
    app.train(train)
    app.evaluate(lambda model, ctx: redpoll.Score(1, each("evaluate", model, ctx)[1]))
    return app


def test_two_processes_train_as_one_with_twice_the_batch():
    settings = {"clients": 2, "config": {"steps": 2}}
    runner = redpoll.LocalRunner(workers=1, processes=2)
    two = played(both_adapters(2), 3, runner=runner, **settings)
    one = played(both_adapters(4), 3, **settings)
    torch.testing.assert_close(two[-1].model, one[-1].model, rtol=1e-3, atol=1e-4)
    for found, expected in zip(two, one, strict=True):
        assert found.metrics == pytest.approx(expected.metrics, rel=1e-3)
    assert two[0].metrics["train.trainer.samples"] == two[0].metrics["train.lightning.samples"] == 8
