"""`ctx.private.opacus` with the real Opacus: its steps, what is public, and a worker's budget."""

import pickle
import re
from pathlib import Path

import numpy as np
import opacus
import pytest
import redpoll
import torch
from fleets import Fleet
from helpers import command, history, wait_until
from opacus.utils.batch_memory_manager import BatchMemoryManager
from private_runs import oracle, report, simulate
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Secure RNG")


def records(count, width=6):
    x = torch.randn(700, width, generator=torch.Generator().manual_seed(1))[:count]
    return TensorDataset(x * torch.linspace(0.01, 3, 700)[:count, None], x[:, :1])


def network(width=6):
    torch.manual_seed(0)
    return torch.nn.Linear(width, 1)


def epoch(module, optimizer, loader, reduction="mean"):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x), y, reduction=reduction).backward()
        optimizer.step()


def private(ctx, net, data, batch, **settings):
    optimizer, settings = torch.optim.SGD(net.parameters(), 1), {"clip": 1, "noise": 1} | settings
    return ctx.private.opacus(net, optimizer, DataLoader(data, batch), **settings)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("splits", [False, True])
def test_a_step_is_that_of_opacus(reduction, splits):
    ours, theirs, data = network(), network(), records(50)
    options = {"loss_reduction": reduction}
    made = private(redpoll.Context(), ours, data, 50, noise=0.001, records=50, **options)
    assert isinstance(made[0], opacus.GradSampleModule)
    assert isinstance(made[1], opacus.optimizers.DPOptimizer)
    with BatchMemoryManager(
        data_loader=made[2], max_physical_batch_size=7 if splits else 50, optimizer=made[1]
    ) as loader:
        epoch(*made[:2], loader, reduction)
    given = {
        "optimizer": torch.optim.SGD(theirs.parameters(), 1),
        "data_loader": DataLoader(data, 50),
    }
    given |= {"module": theirs, "noise_multiplier": 0, "max_grad_norm": 1, **options}
    epoch(*opacus.PrivacyEngine().make_private(**given), reduction)
    assert not torch.allclose(theirs.weight, network().weight, atol=0.01)
    assert torch.allclose(
        ours.weight, theirs.weight, atol=0.005 / (50 if reduction == "mean" else 1)
    )


def play(data, rounds=1, width=6, clients=1, **settings):
    """Each client's network stays in `ctx.cache`, and its true count of records in its samples."""
    app = redpoll.App()
    app.setup(lambda ctx: network(width))

    def train(model, ctx):
        ctx.cache.load_state_dict(model)
        epoch(*private(ctx, ctx.cache, data, 64, records=640, noise=1.5 + ctx.index))
        return ctx.cache.state_dict(), len(data)

    settings = {"privacy_key": "key", "app": app} | settings
    return list(simulate(train, network(width).state_dict(), clients, **settings).rounds(rounds))


def test_a_record_more_changes_neither_the_noise_nor_anything_public():
    # These records have no gradient but the bias's, so the weights move by noise alone.
    def blank(count):
        return TensorDataset(torch.zeros(count, 4000), torch.ones(count, 1))

    [fewer], [more] = (play(blank(count), width=4000) for count in (640, 641))
    assert torch.equal(fewer.model["weight"], more.model["weight"])
    assert (fewer.samples, fewer.epsilon) == (more.samples, more.epsilon) and more.samples == 640
    moved = fewer.model["weight"] - network(4000).weight.detach()
    assert moved.std().item() == pytest.approx(1.5 * 10**0.5 / 64, rel=0.04)


def test_a_record_whose_gradient_is_not_finite_counts_as_zero():
    x, y = records(640).tensors
    spoilt = TensorDataset(torch.cat([x, torch.full((60, 6), torch.inf)]), torch.cat([y, y[:60]]))
    [clean], [found] = play(records(640)), play(spoilt)
    assert torch.allclose(found.model["weight"], clean.model["weight"], atol=1e-5)


def test_empty_batches_get_their_steps_too():
    [r] = play(records(1))
    assert r.epsilon == pytest.approx(oracle(1.5, 0.1, 10), rel=0.002)
    assert r.model["weight"].isfinite().all()


def test_a_simulation_keeps_its_clients_ledgers_through_a_resume():
    *_, whole = play(records(640), 3, clients=2, privacy_key="key")
    play(records(640), 1, clients=2, out="out")
    _, third = play(records(640), 3, clients=2, out="out", privacy_key=None)
    assert torch.equal(third.model["weight"], whole.model["weight"])
    assert third.epsilon == whole.epsilon == pytest.approx(oracle(1.5, 0.1, 30), rel=0.002)
    [budget] = report("out")["budgets"]
    assert (budget["unit"], budget["epsilon_spent"]) == ("record", history("out")[-1]["epsilon"])
    [other] = play(records(640), privacy_key=None)
    assert not torch.equal(other.model["weight"], play(records(640))[0].model["weight"])


def test_uses_that_the_accountant_could_not_follow_are_refused():
    ctx, data = redpoll.Context(), records(50)
    module, optimizer, loader = private(ctx, network(), data, 50, records=50)
    batch = list(loader)
    epoch(module, optimizer, batch)
    with pytest.raises(redpoll.BadValue, match="each private step needs a new batch"):
        epoch(module, optimizer, batch)
    optimizer.noise_multiplier = 0.1
    with pytest.raises(redpoll.BadValue, match="can't change its noise"):
        epoch(module, optimizer, loader)
    net = network()
    part = DataLoader(data, 5, sampler=SubsetRandomSampler(range(9)))
    with pytest.raises(redpoll.BadValue, match="would ignore its sampler"):
        ctx.private.opacus(
            net, torch.optim.SGD(net.parameters(), 1), part, clip=1, noise=1, records=9
        )
    with pytest.raises(opacus.validators.errors.UnsupportedModuleError):
        private(ctx, torch.nn.BatchNorm1d(6), data, 5, records=50)
    assert pickle.loads(pickle.dumps(ctx))._private is None

    app, kept = redpoll.App(), []
    app.evaluate(lambda model, ctx: private(ctx, network(), data, 5, records=50))

    def train(model, ctx):
        kept.append(private(ctx, network(), data, 5, records=50))
        return model, 1

    [r] = simulate(train, np.zeros(1), 1, app).rounds(1)
    assert "only train can take private steps" in r.failures["0"] and r.epsilon is None
    with pytest.raises(redpoll.BadValue, match="an earlier call of train"):
        list(kept[0][2])


APP = """
    import os, time
    from pathlib import Path
    import redpoll, torch
    from torch.utils.data import DataLoader, TensorDataset

    app = redpoll.App()
    app.init(lambda ctx: torch.nn.Linear(4, 1).state_dict())
    app.evaluate(lambda model, ctx: redpoll.Score(99, {"a": 1}))

    @app.train
    def train(model, ctx):
        print("process", os.getpid(), flush=True)
        net, data = torch.nn.Linear(4, 1), TensorDataset(torch.ones(99, 4))
        net.load_state_dict(model)
        if noise := ctx.config.get("noise", 2):
            given = net, torch.optim.SGD(net.parameters(), 0.1), DataLoader(data, 10)
            module, optimizer, loader = ctx.private.opacus(*given, clip=1, noise=noise, records=100)
            for (x,) in loader:
                optimizer.zero_grad(), module(x).mean().backward(), optimizer.step()
        ctx.state["rounds"] = ctx.state.get("rounds", 0) + 1
        assert ctx.state["rounds"] == ctx.round
        return net.state_dict(), 99, {"loss": 1}

    @app.round
    def play(model, server):
        model = server.train(model).aggregate()
        redpoll.save(model, f"seen-{len(list(Path().glob('seen-*')))}.npz")
        if Path("dies").exists():
            Path("dies").unlink(), os._exit(9)
        return model
"""


@pytest.mark.slow
def test_a_workers_budget_for_records():
    def spent():
        return [(x["name"], x["releases"]) for x in report(".redpoll/a")["budgets"]]

    def steps(count, noise=2):
        return [{"noise": noise, "rate": 0.1, "count": count}]

    with Fleet(app=APP) as fleet:

        def run(rounds, *flags):
            return fleet.run("--clients=a", f"--rounds={rounds}", *flags)

        Path("dies").touch()
        first = run(1)
        worker = fleet.worker("a", "--budget=epsilon=1.2,unit=record")
        first.ends(9)
        # The update that the killed run has seen is served again, and is paid for once.
        assert "evaluate and queries get no noise" in first.start().ends(0)
        assert Path("seen-0.npz").read_bytes() == Path("seen-1.npz").read_bytes()
        assert spent() == [("default", steps(10))] and worker.log.count("process") == 1
        [line] = history("out")
        assert (line["samples"], line["metrics"]) == (100, {})
        assert line["epsilon"] == pytest.approx(oracle(2, 0.1, 10), rel=0.002)

        run(2).ends(0)
        assert "BudgetSpent: this release would take epsilon to 1.29" in run(3).ends(1)
        assert "is fixed to noise 2 and the sampling rate 0.1" in run(3, "--config=noise=9").ends(1)
        assert "has taken no step through ctx.private" in run(3, "--config=noise=0").ends(1)
        assert spent() == [("default", steps(20))] and report(".redpoll/a")["without_noise"] == []

        worker.kill()
        flags = ["--budget=epsilon=1,unit=record,name=2027", "--allow-unnoised"]
        worker = fleet.worker("a", *flags, waits=False)
        run(3, "--config=noise=9").ends(0)
    found = report(".redpoll/a")
    assert spent() == [("default", steps(20)), ("2027", steps(10, 9))]
    total = oracle(2, 0.1, 20) + oracle(9, 0.1, 10)
    assert found["totals"] == [
        {"unit": "record", "epsilon_spent": pytest.approx(total, 0.01), "delta": 2e-5}
    ]
    assert found["allow_unnoised"] and found["without_noise"] == ["scores of evaluate"]
    assert "All budgets for a record together" in command("report", ".redpoll/a")


@pytest.mark.slow
def test_an_attempt_that_is_not_released_ends_the_apps_process():
    with Fleet(app=APP) as fleet:
        run = fleet.run("--clients=a", "--rounds=1", "--retries=1", "--config=noise=0.3")
        worker = fleet.worker("a", "--budget=epsilon=1,unit=record")
        run.ends(1)
        wait_until(lambda: worker.log.count("BudgetSpent") == 2)
    assert len(set(re.findall(r"process (\d+)", worker.log))) == 2
    assert (
        not list(Path(".redpoll/a").glob("state/*/*"))
        and report(".redpoll/a")["budgets"][0]["releases"] == []
    )


@pytest.mark.slow
def test_an_update_that_does_not_fit_the_encoding_is_paid_for_like_any_other():
    huge = APP.replace('return net.state_dict(), 99, {"loss": 1}', "return big(net), 99")
    huge += "\n    big = lambda net: {name: x + 1e30 for name, x in net.state_dict().items()}\n"
    with Fleet(app=huge) as fleet:
        run = fleet.run("--clients=a,b", "--rounds=1", "--retries=3", "--secure=colluders=0")
        worker = fleet.worker("a", "--budget=epsilon=1.2,unit=record")
        fleet.worker("b")
        assert "BudgetSpent" in run.ends(1)
    assert worker.log.count("too large for precision") == 2
    assert report(".redpoll/a")["budgets"][0]["releases"][0]["count"] == 20


@pytest.mark.slow
def test_a_new_version_of_the_app_gets_no_reply_from_the_journal_and_an_extra_is_reported():
    with Fleet(app=APP) as fleet:
        Path("dies").touch()
        run = fleet.run("--clients=a", "--rounds=1")
        worker = fleet.worker("a", "--budget=epsilon=8,unit=record")
        run.ends(9)
        text = Path("app.py").read_text().replace("App()", 'App(version="2")')
        new = "redpoll.Update(net.state_dict(), 99, extra=len(data))"
        Path("app.py").write_text(text.replace('net.state_dict(), 99, {"loss": 1}', new))
        run.start().ends(0)
    found = report(".redpoll/a")
    assert worker.log.count("process") == 2 and found["budgets"][0]["releases"][0]["count"] == 20
    assert found["without_noise"] == ["the extra of train"]
