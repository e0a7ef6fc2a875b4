"""The examples of rounds, queries and pooled metrics, each against an outside implementation."""

import importlib
import inspect
import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import ROOT, bits, command, history, run

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
SITES = ["north", "south", "east"]


@pytest.fixture
def example(monkeypatch):
    """Imports one, such as "trees/bagging". Its folder's modules are forgotten after the test."""

    def load(path):
        monkeypatch.syspath_prepend((EXAMPLES / path).parent)
        return importlib.import_module(Path(path).name)

    yield load
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(EXAMPLES)):
            del sys.modules[name]


def here(app, clients, **settings):
    """A run in this process, which saves each test from importing its libraries again."""
    return redpoll.Run(app, clients, runner=redpoll.LocalRunner(0), **settings)


def arrays(model):
    return {name: tensor.detach().numpy().copy() for name, tensor in model.items()}


def gap(model, other):
    assert model.keys() == other.keys()
    return max(np.abs(model[name] - other[name]).max() for name in model)


def pfl_scaffold(net, parts, cohorts, *, lr, epochs, batch, turn_sign=True):
    """Trains `net` with pfl's SCAFFOLD, with the clients of each of `cohorts` in turn.

    pfl 0.6.0 adds (y - x) / (steps * lr) to a client's control, where the paper has x - y. With
    `turn_sign`, it is told a negative rate, and only its optimiser gets the positive one.
    """
    import torch
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.user_state import InMemoryUserStateStorage
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Weighted
    from pfl.model.pytorch import PyTorchModel

    class EvenBatches(Dataset):
        def iter(self, size):
            count = math.ceil(len(self) / (size or len(self)))
            return zip(*(x.tensor_split(count) for x in self.raw_data), strict=True)

    net.loss = lambda x, y: torch.nn.functional.cross_entropy(net(x), y)
    net.metrics = lambda x, y: {"unused": Weighted(0, 1)}
    model = PyTorchModel(
        net,
        local_optimizer_create=lambda weights, lr: torch.optim.SGD(weights, lr=abs(lr)),
        central_optimizer=torch.optim.SGD(net.parameters(), lr=1),
    )
    turns = iter([int(name) for cohort in cohorts for name in cohort])
    users = FederatedDataset(lambda i: EvenBatches(parts[i], user_id=str(i)), turns.__next__)
    settings = SCAFFOLDParams(
        central_num_iterations=len(cohorts),
        evaluation_frequency=len(cohorts),
        train_cohort_size=len(cohorts[0]),
        val_cohort_size=0,
        population=len(parts),
        use_gradient_as_control_variate=False,
        user_state_storage=InMemoryUserStateStorage(),
    )
    local = NNTrainHyperParams(
        local_learning_rate=-lr if turn_sign else lr,
        local_num_epochs=epochs,
        local_batch_size=batch,
    )
    SCAFFOLD().run(settings, SimulatedBackend(users, None), model, local, NNEvalHyperParams(None))
    return arrays(net.state_dict())


def test_pfl_reaches_the_pooled_fit_only_with_the_papers_sign():
    import torch
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(i - 1.5, 1 + i, (40, 2)) for i in range(4)])
    y = np.stack([rng.logistic(size=40) < x[i] @ rng.normal(size=2) for i in range(4)])
    pooled = LogisticRegression(C=np.inf, tol=1e-12).fit(np.vstack(x), y.ravel())
    parts = list(zip(torch.tensor(x).float(), torch.tensor(y).long(), strict=True))

    def error(turn_sign):
        torch.manual_seed(0)
        settings = {"lr": 0.05, "epochs": 10, "batch": 40, "turn_sign": turn_sign}
        weight = pfl_scaffold(torch.nn.Linear(2, 2), parts, ["0123"] * 25, **settings)["weight"]
        return np.abs(weight[1] - weight[0] - pooled.coef_).max()

    assert error(turn_sign=True) < 0.01 and error(turn_sign=False) > 1


FEW_IMAGES = {"images": 2000, "epochs": 2}


def test_scaffold_against_pfl(example, monkeypatch):
    import torch

    uneven, app = example("fashion/uneven"), example("fashion/scaffold_round").app
    # pfl doesn't shuffle, and gives all clients the same weight.
    monkeypatch.setattr(torch, "randperm", torch.arange)
    ours = here(
        app, 6, fraction=0.5, max_samples=1, config=FEW_IMAGES, model=(first := start(uneven))
    )
    cohorts = [r.clients for r in ours.rounds(5)]
    parts = uneven.setup(redpoll.Context(clients=6, config=FEW_IMAGES))["parts"]
    parts = [(images / 255, labels) for images, labels in parts]
    settings = {"lr": uneven.LR, "epochs": 2, "batch": uneven.BATCH}
    theirs = pfl_scaffold(uneven.network(first), parts, cohorts, **settings)
    assert gap(arrays(ours.model), theirs) < 1e-5
    assert gap(arrays(first), theirs) > 0.05


def start(uneven):
    import torch

    torch.manual_seed(0)
    return uneven.network().state_dict()


def test_scaffold_by_hand_has_the_strategys_bits(example):
    by_hand, built_in = example("fashion/scaffold_round"), example("fashion/scaffold")
    settings = {"fraction": 0.5, "config": FEW_IMAGES}
    *_, one = here(by_hand.app, 6, **settings).rounds(4)
    *_, other = here(built_in.app, 6, strategy="scaffold", **settings).rounds(4)
    assert bits(arrays(one.model)) == bits(arrays(other.model))
    assert len(inspect.getsourcelines(by_hand.scaffold)[0]) < 15


def test_fednova_against_the_papers_formula(example):
    uneven, fednova, updates = example("fashion/uneven"), example("fashion/fednova"), []

    @fednova.app.train
    def recorded(model, ctx):
        updates.append(fednova.train(model, ctx))
        return updates[-1]

    first = start(uneven)
    [r] = here(fednova.app, 6, strategy="fednova", config=FEW_IMAGES, model=first).rounds(1)
    samples = np.array([update.samples for update in updates])
    p, steps = samples / 2000, 2 * np.ceil(samples / uneven.BATCH)
    assert [update.metrics["steps"] for update in updates] == list(steps)
    expected, mean = {}, {}
    for name, x in arrays(first).items():
        changes = np.stack([arrays(update.model)[name] - x for update in updates])
        expected[name] = x + (p @ steps) * np.tensordot(p / steps, changes, 1)
        mean[name] = x + np.tensordot(p, changes, 1)
    assert gap(arrays(r.model), expected) < 1e-7
    assert gap(mean, expected) > 1e-3


def test_the_plot_of_drift(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["drift.py", "--rounds=5", "--images=6000", "--workers=0"])
    example("fashion/drift").main()
    names, found = zip(*re.findall(r"(\w+) +([\d.]+)%", capsys.readouterr().out), strict=True)
    assert names == ("fedavg", "scaffold", "fedavg", "scaffold", "fednova")
    equal_fedavg, equal_scaffold, fedavg, _, fednova = map(float, found)
    assert equal_scaffold > equal_fedavg > 25 and fednova > fedavg > 25
    assert Path("runs/drift.png").read_bytes().startswith(b"\x89PNG")


def metrics(app, *flags, out="out"):
    command("run", EXAMPLES / app, "--out", out, "--workers=1", *flags)
    return [line["metrics"] for line in history(out)]


def test_ifca_finds_each_clusters_own_fit(example):
    from sklearn.linear_model import LinearRegression

    ifca = example("clusters/ifca")
    *_, last = metrics("clusters/ifca.py", "--clients=30", "--rounds=30")
    assert [last[f"server.members.{cluster}"] for cluster in range(3)] == [10] * 3
    models = redpoll.load("out/model.safetensors").values()
    for law in range(3):
        x, y = zip(
            *(ifca.own_data(redpoll.Context(index=i)) for i in range(law, 30, 3)), strict=True
        )
        fit = LinearRegression(fit_intercept=False).fit(np.vstack(x), np.hstack(y))
        assert min(np.abs(model - fit.coef_).max() for model in models) < 1e-6
    *_, single = here(ifca.app, 30, config={"models": 1}).rounds(30)
    assert single.metrics["evaluate.loss"] > 100 * last["evaluate.loss"]


def test_power_of_choice_trains_the_candidates_with_most_loss(example):
    from scipy.special import softmax
    from sklearn.metrics import log_loss

    choice = example("selection/power_of_choice")
    parts = choice.setup(redpoll.Context(clients=30))
    model = np.random.default_rng(0).normal(0, 0.01, (64, 10))

    def loss(name):
        x, y = parts[int(name)]
        return log_loss(y, softmax(x @ model, axis=1), labels=range(10))

    # The built-in round trains all of the same candidates.
    plain = redpoll.App()
    plain.train(lambda model, ctx: redpoll.Update(model, 1))
    drawn = [r.clients for r in here(plain, 30, fraction=0.5, model=model).rounds(20)]
    rounds = here(choice.app, 30, fraction=0.5, model=model).rounds(20)
    for r, candidates in zip(rounds, drawn, strict=True):
        assert set(r.clients) == set(sorted(candidates, key=loss)[-3:])
        model = r.model
    assert r.metrics["evaluate.accuracy"] > 0.7


def pooled_rows(tables, part):
    x, y = zip(*(table[part] for table in tables), strict=True)
    return np.vstack(x), np.hstack(y)


def xgboost_on(x, y, trees, base_margin=None, **settings):
    import xgboost

    settings |= {"objective": "binary:logistic", "base_score": 0.5, "max_depth": 5, "nthread": 1}
    return xgboost.train(settings, xgboost.DMatrix(x, y, base_margin=base_margin), trees)


def test_bagging_against_xgboost(example):
    from sklearn.metrics import roc_auc_score

    bagging = example("trees/bagging")
    tables = example("trees/synthetic").setup(redpoll.Context(clients=8))
    *_, last = metrics("trees/bagging.py", "--clients=8", "--rounds=30", "--evaluate-every=30")
    ours = bagging.booster(redpoll.load("out/model.safetensors"))
    assert ours.num_boosted_rounds() == 8 * 30

    def margin(boosters, x):
        return sum(
            (b.inplace_predict(x, predict_type="margin") for b in boosters), np.zeros(len(x))
        )

    # The first three rounds again, with trees that stay apart.
    apart, (x, y) = [], pooled_rows(tables, "held")
    for _ in range(3):
        own = [table["train"] for table in tables]
        apart += [xgboost_on(*rows, 1, margin(apart, rows[0]), eta=0.3 / 8) for rows in own]
    assert margin([ours[:24]], x) == pytest.approx(margin(apart, x), abs=1e-5)

    area = roc_auc_score(y, ours.inplace_predict(x))
    pooled = roc_auc_score(y, xgboost_on(*pooled_rows(tables, "train"), 30).inplace_predict(x))
    alone = [roc_auc_score(y, xgboost_on(*t["train"], 30).inplace_predict(x)) for t in tables]
    assert last["evaluate.auc"] == pytest.approx(area, abs=1e-4)
    assert area > max(*alone, pooled - 0.01)


def test_trees_from_histograms_against_xgboost(example):
    from sklearn.metrics import roc_auc_score

    trees = example("trees/histograms")
    tables = example("trees/synthetic").setup(redpoll.Context(clients=8))
    *_, last = metrics("trees/histograms.py", "--clients=8", "--rounds=30", "--evaluate-every=30")
    model, (x, y) = redpoll.load("out/model.safetensors"), pooled_rows(tables, "train")
    quantiles = np.quantile(x, np.arange(1, 64) / 64, axis=0).T
    assert model["cuts"] == pytest.approx(quantiles, abs=0.05)

    # Given the same bins, XGBoost grows the same trees.
    bins = trees.binned(x, model)
    theirs = xgboost_on(bins, y, 30).inplace_predict(bins)
    assert trees.predict(bins, model) == pytest.approx(theirs, abs=1e-5)

    held, labels = pooled_rows(tables, "held")
    pooled = roc_auc_score(labels, xgboost_on(x, y, 30).inplace_predict(held))
    assert last["evaluate.auc"] == pytest.approx(pooled, abs=0.005)


@pytest.fixture
def patients():
    """Writes the sites' tables, and gives them pooled."""
    import pandas as pd

    runpy.run_path(EXAMPLES / "study/patients.py", run_name="__main__")
    return pd.concat(pd.read_csv(f"{site}-patients.csv") for site in SITES)


def test_the_cohort_against_pandas_and_lifelines(example, patients):
    from lifelines import KaplanMeierFitter

    cohort = example("study/cohort")
    found, table = here(cohort.app, SITES).ask("describe").sum(), patients[cohort.MEASURES]
    assert found["patients"].value == len(patients)
    assert found["measures"].mean == pytest.approx(table.mean().to_numpy(), rel=1e-12)
    assert found["measures"].std == pytest.approx(table.std().to_numpy(), rel=1e-12)
    assert list(found["measures"].count) == list(table.count())
    assert list(found["measures"].missing) == list(table.isna().sum()) != [0, 0, 0]
    assert found["stage"].counts == patients["stage"].value_counts().to_dict()

    fitted = KaplanMeierFitter().fit(patients["months"], patients["died"])
    curve = fitted.survival_function_at_times(list(cohort.MONTHS)).to_numpy()
    assert found["survival"].curve == pytest.approx(curve, abs=1e-12)
    assert found["survival"].median == fitted.median_survival_time_ < 60


def test_the_cohort_table_is_the_one_in_the_docs(patients):
    printed = run([sys.executable, EXAMPLES / "study/cohort.py"])
    assert f"{patients['bmi'].mean():.2f} ({patients['bmi'].std():.2f})\n" in printed
    assert printed in (ROOT / "docs/examples.md").read_text()
    flags = ["describe", "--clients", ",".join(SITES), "--workers=1"]
    assert str(len(patients)) in command("ask", EXAMPLES / "study/cohort.py", *flags)


def test_newton_against_scikit_learn(example, patients):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import confusion_matrix, roc_auc_score

    newton = example("study/newton")
    *_, last = here(newton.app, SITES, out="out").rounds(20)
    assert last.number < 10
    table, y = patients[newton.COLUMNS], patients["responded"]
    assert last.model["mean"] == pytest.approx(table.mean().to_numpy(), rel=1e-12)
    assert last.model["std"] == pytest.approx(table.std().to_numpy(), rel=1e-12)

    x = ((table - table.mean()) / table.std()).fillna(0)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-14).fit(x, y)
    assert last.model["weights"] == pytest.approx([*fit.intercept_, *fit.coef_[0]], abs=1e-10)

    auc, area = last.pooled["evaluate.auc"], roc_auc_score(y, fit.predict_proba(x)[:, 1])
    assert abs(auc.area - area) <= auc.error < 1e-3
    matrix = last.pooled["evaluate.accuracy"].matrix
    assert matrix.tolist() == confusion_matrix(y, fit.predict(x)).tolist()
    assert last.metrics["evaluate.accuracy"] == pytest.approx(fit.score(x, y))

    flags = ["out/model.safetensors", "--clients", ",".join(SITES), "--workers=1"]
    assert f"{area:.3f}"[:4] in command("evaluate", EXAMPLES / "study/newton.py", *flags)
