"""More than plain tensors: metadata, ties, extra state, sparse, rare dtypes."""

import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import redpoll
import safetensors.torch
import torch
from fleets import Fleet, Relay
from helpers import command, f32
from torch import nn

INLINE = redpoll.LocalRunner(0)
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


class Versioned(nn.Linear):
    """Version 1 stored its weight transposed."""

    _version = 2

    def __init__(self):
        super().__init__(2, 2, bias=False)
        self.weight.data = torch.tensor([[1.0, 2], [3, 4]])

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Whole(nn.Module):
    """It has all that a state dict can have."""

    def __init__(self, has_extra=True):
        super().__init__()
        self.versioned, self.embed, self.head = Versioned(), nn.Embedding(4, 2), nn.Linear(2, 4)
        self.head.weight = self.embed.weight
        self.register_buffer("neighbours", torch.eye(3).to_sparse())
        self.recipe = WithRecipe() if has_extra else None


class WithRecipe(nn.Module):
    def get_extra_state(self):
        return {"recipe": "v1", "blob": b"\0\1", "scale": torch.ones(1)}

    def set_extra_state(self, state):
        assert (state["recipe"], state["blob"], state["scale"]) == ("v1", b"\0\1", 1)


def loads(state, has_extra):
    net = Whole(has_extra)
    net.load_state_dict(state)
    assert net.versioned.weight.tolist() == [[1, 2], [3, 4]]
    assert torch.equal(state["neighbours"].to_dense(), torch.eye(3))
    return net


@pytest.mark.parametrize("has_extra", [False, True])
def test_the_mean_loads_from_memory_a_snapshot_and_a_file(has_extra):
    a, b = Whole(has_extra).state_dict(), Whole(has_extra).state_dict()
    loads(mean := redpoll.aggregate([(a, 1), (b, 1)]).model, has_extra)
    aggregator = redpoll.Aggregator("fedavgm", model=a)
    aggregator.contribute("b", b, 1)
    loads(redpoll.Aggregator.restore(aggregator.snapshot()).aggregate().model, has_extra)
    torch.save({"model": a, "epoch": 1}, "a.pt")
    torch.save(b, "b.pt")
    redpoll.save(redpoll.aggregate([("a.pt", 1), ("b.pt", 1)]).model, "mean.pt")
    loads(saved := torch.load("mean.pt", weights_only=True), has_extra)
    assert torch.equal(saved["head.weight"], mean["head.weight"])


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("has_extra", [False, True])
def test_a_run_its_resume_and_its_clients_state_keep_all(has_extra, has_hook):
    app = redpoll.App()
    app.init(lambda ctx: Whole(has_extra).state_dict())
    app.test(lambda model, ctx: {"loads": bool(loads(model, has_extra))})
    if has_hook:

        @app.round
        def own(model, server):
            model = server.train(model).aggregate()
            # The model no longer has the layout of `init`'s, so only the checkpoint knows its form.
            model.move_to_end("neighbours")
            return model

    @app.train
    def train(model, ctx):
        loads(ctx.state.setdefault("own", model), has_extra)
        net = loads(model, has_extra)
        net.embed.weight.data += 1
        return net.state_dict(), 1

    for last in 1, 2:
        run = redpoll.Run(app, 2, out="out", runner=INLINE)
        [r] = run.rounds(last)
        assert not r.failures and r.metrics["test.loads"]
    loads(run.model, has_extra)
    assert "head.weight" in safetensors.torch.load_file("out/model.safetensors")


def test_a_client_warns_if_the_model_has_lost_a_version_that_matters():
    def play(net, model):
        app = redpoll.App()
        app.train(lambda model, ctx: (net.state_dict(), 1))
        with warnings.catch_warnings(record=True, action="always") as warned:
            list(redpoll.Run(app, 1, model=model, runner=INLINE).rounds(1))
        return " ".join(str(it.message) for it in warned)

    norms = [nn.BatchNorm1d(2), nn.InstanceNorm1d(2)]
    net = nn.Sequential(*norms, Versioned())
    redpoll.save(net.state_dict(), "a.safetensors"), redpoll.save(net.state_dict(), "a.pt")
    assert "2 is of version 2, but the run's model has no _metadata" in play(net, "a.safetensors")
    assert not play(net, "a.pt")
    assert not play(net[:2], dict(net[:2].state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_with_a_range_for_each_channel():
    from torch.ao import quantization

    def trained(model=None, batches=1):
        net = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 4))
        net.qconfig = quantization.get_default_qat_qconfig()
        net = quantization.prepare_qat(net)
        model and net.load_state_dict(model)
        for _ in range(batches):
            net(torch.randn(5, 3))
        return net.state_dict()

    app = redpoll.App()
    app.train(lambda model, ctx: (trained(model), 1))
    with pytest.raises(redpoll.RoundFailed, match="first forward pass"):
        list(redpoll.Run(app, 2, model=trained(batches=0), runner=INLINE, retries=0).rounds(1))
    [_, last] = redpoll.Run(app, 2, model=trained(), runner=INLINE).rounds(2)
    assert not last.failures and last.model["1.weight_fake_quant.scale"].shape == (4,)


def test_metadata_with_objects_in_it_keeps_its_versions():
    state = Versioned().state_dict()
    state._metadata[""]["dtype"] = torch.float32
    assert redpoll.aggregate([(state, 1)]).model._metadata == {"": {"version": 2}}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(1),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((2, 1)),
    ],
)
def test_each_sparse_layout_comes_back(make):
    with warnings.catch_warnings(action="ignore"):
        a, b = make(torch.eye(4)), make(3 * torch.eye(4))
    torch.save({"w": a}, "a.pt")
    out = redpoll.aggregate([("a.pt", 1), ({"w": b}, 1)]).model["w"]
    assert (out.layout, out.values().shape) == (a.layout, a.values().shape)
    assert torch.equal(out.to_dense(), 2 * torch.eye(4))


def test_a_sparse_tensor_that_would_fill_the_memory_is_refused():
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
    with pytest.raises(redpoll.BadUpdate, match="over 16 GiB when dense"):
        redpoll.aggregate([({"w": huge}, 1)])


def tied(x):
    table = torch.full((4, 2), float(x))
    return {"embed.weight": table, "head.weight": table.detach()}


def test_tied_tensors_pair_with_a_file_that_has_one_of_them():
    torch.save(tied(1), "a.pt")
    redpoll.save({"embed.weight": tied(3)["embed.weight"]}, "b.safetensors")
    assert list(redpoll.aggregate([("b.safetensors", 1), ("a.pt", 1)]).model) == ["embed.weight"]
    command("aggregate", "a.pt", "b.safetensors", "-o", "mean.pt")
    embed, head = torch.load("mean.pt", weights_only=True).values()
    assert embed.data_ptr() == head.data_ptr() and head.unique().tolist() == [2]
    redpoll.save(tied(1), "both.safetensors")
    with pytest.raises(redpoll.BadUpdate, match=r"head.weight is missing\n.*tied to embed.weight"):
        redpoll.aggregate([("both.safetensors", 1), ("b.safetensors", 1)])


def test_tensors_that_only_start_as_one_go_their_own_ways():
    app = redpoll.App()

    @app.train
    def train(model, ctx):
        model["head.weight"] += 1
        return model, 1

    [*_, r] = redpoll.Run(app, 2, model=tied(0), runner=INLINE).rounds(2)
    assert [x.unique().tolist() for x in r.model.values()] == [[0], [2]]
    with pytest.raises(redpoll.RoundFailed, match=r"head.weight differs from embed.weight"):
        list(redpoll.Run(app, 3, model=tied(0), runner=INLINE, secure=True, retries=0).rounds(1))


def test_a_tie_that_has_ended_fills_no_missing_tensor():
    apart = {"embed.weight": tied(1)["embed.weight"], "head.weight": tied(2)["head.weight"]}
    aggregator = redpoll.Aggregator(model=tied(0))
    aggregator.contribute("a", apart, samples=1), aggregator.aggregate()
    with pytest.raises(redpoll.BadUpdate, match=r"head\.weight is missing"):
        aggregator.contribute("a", {"embed.weight": apart["embed.weight"]}, samples=1)


def test_tied_tensors_get_the_same_noise():
    app = redpoll.App()
    app.train(lambda model, ctx: (tied(1), 1))
    run = redpoll.Run(
        app, 3, model=tied(0), runner=INLINE, privacy=redpoll.Privacy(noise=1, clip=1)
    )
    embed, head = [*run.rounds(2)][-1].model.values()
    assert torch.equal(embed, head) and len(embed.unique()) == 8


TIED_APP = """
    import redpoll, torch

    def tied(table):
        return {"embed.weight": table, "head.weight": table.detach()}

    app = redpoll.App()
    app.init(lambda ctx: tied(torch.zeros(1000, 250)))

    @app.train
    def train(model, ctx):
        assert torch.equal(*model.values())
        return tied(model["head.weight"] + 1), 1
"""


@pytest.mark.slow
def test_tied_tensors_travel_once_in_each_direction():
    with Fleet(app=TIED_APP) as fleet:
        run = fleet.run("--clients=1", "--rounds=3")
        with Relay(fleet.port, records=True) as line:
            url = fleet.join.read_text().strip().replace(f"127.0.0.1:{fleet.port}", line.address)
            fleet.worker("a", url=url)
            run.ends(0)
    assert 6e6 < len(line.seen) < 6.5e6
    assert [x.mean() for x in redpoll.load("out/model.safetensors").values()] == [3, 3]


def test_a_list_pairs_with_the_names_of_savez_and_a_prefix_is_explained():
    np.savez("a.npz", f32(1), f32(1, 1))
    assert redpoll.aggregate([([f32(3), f32(5, 5)], 1), ("a.npz", 1)]).model[1].tolist() == [3, 3]
    assert redpoll.aggregate([("a.npz", 1), ([f32(3), f32(5, 5)], 1)]).model["arr_0"] == 2
    for prefix, cause in ("_module.", "Opacus"), ("model.", "a module or a dict that holds"):
        with pytest.raises(redpoll.BadUpdate, match=f'prefix "{prefix}".*{cause}'):
            redpoll.aggregate([({"fc.w": f32(1)}, 1), ({prefix + "fc.w": f32(1)}, 1)])


@pytest.mark.parametrize("name", FLOAT8)
def test_the_mean_of_every_two_floats_of_8_bits_is_rounded_once(name):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    values = values[np.isfinite(values.astype(float))]
    a, b = (np.ascontiguousarray(x) for x in np.meshgrid(values, values))
    exact = (3 * a.astype(float) + b.astype(float)) / 4
    out = redpoll.aggregate([(a, 3), (b, 1)]).model
    # `ml_dtypes` rounds from float64 directly.
    assert out.dtype == a.dtype and out.tobytes() == exact.astype(a.dtype).tobytes()
    middle = redpoll.aggregate([(a, 1), (b, 1), (np.zeros_like(a), 1)], "median").model
    assert np.array_equal(middle, np.median([a.astype(float), b.astype(float), 0 * exact], axis=0))
    with pytest.raises(redpoll.BadUpdate, match="NaN"):
        redpoll.aggregate([(np.array([np.nan], a.dtype), 1)])
    with pytest.raises(redpoll.BadValue, match=f"too large for {name}"):
        redpoll.aggregate([(values.max(keepdims=True), 1)], "fedavgm:lr=2", model=values[:1])


@pytest.mark.parametrize("name", [*FLOAT8, "complex64"])
def test_rare_dtypes_in_files_and_under_an_optimiser(name):
    def model(x):
        values = torch.tensor([[x, -2 * x]]) * (1 + 2j if name == "complex64" else 1)
        return {"w": values.to(getattr(torch, name)), "flag": torch.ones(1, dtype=torch.uint8)}

    def is_model(found, x):
        wanted = model(x)["w"]
        same = torch.equal(found["w"].view(torch.uint8), wanted.view(torch.uint8))
        return same and (found["w"].dtype, found["w"].shape) == (wanted.dtype, wanted.shape)

    safetensors.torch.save_file(model(1.0), "a.safetensors")
    torch.save(model(3.0), "b.pt")
    mean = redpoll.aggregate([("b.pt", 1), ("a.safetensors", 1)]).model
    redpoll.save(mean, "mean.safetensors")
    assert is_model(mean, 2.0) and is_model(safetensors.torch.load_file("mean.safetensors"), 2.0)
    assert is_model(redpoll.aggregate([(mean, 1)], "fedavgm:lr=2", model=model(1.0)).model, 3.0)
    row = next(line for line in command("inspect", "mean.safetensors").splitlines() if name in line)
    assert "[1, 2]" in row


def test_complex_numbers_in_numpys_files_and_in_the_mapper():
    x = np.complex64([[1, 2j, 3], [4, 5, 6j]])
    np.savez("a.npz", swapped=x.astype(">c8"), transposed=np.asfortranarray(x))
    redpoll.save(redpoll.load("a.npz"), "b.npz")
    assert all(np.array_equal(found, x) for found in np.load("b.npz").values())
    assert redpoll.aggregate([(torch.tensor(x).conj(), 1)]).model[0, 1] == -2j
    with pytest.raises(redpoll.BadUpdate, match="has dtype float32, expected complex64"):
        redpoll.aggregate([(x, 1), (x.real.copy(), 1)])
    mapper = redpoll.Mapper("turns", "store")
    mapper.map(x, "a")
    mapper.map(x, "b")
    assert np.array_equal(mapper.reduce("sum"), 2 * x)
    with pytest.raises(redpoll.BadValue, match="is complex, so it has only a sum and a mean"):
        mapper.reduce("mul")
    with pytest.raises(redpoll.BadFile, match="no dtype for float8_e5m2"):
        redpoll.save(np.ones(1, ml_dtypes.float8_e5m2), "a.npy")
    assert not Path("a.npy").exists()


def observing_app():
    app = redpoll.App()
    app.init(lambda ctx: {"least": f32(np.inf), "most": f32(-np.inf), "mask": f32(-np.inf, 0)})

    @app.train
    def train(model, ctx):
        seen = {"least": f32(-1 - 2 * ctx.index), "most": f32(2 + 4 * ctx.index)}
        return model | seen, 1, {"steps": 1 + ctx.index}

    return app


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "median", "trimmed-mean", "fednova"])
def test_training_may_replace_the_first_models_infinities(strategy):
    [r] = redpoll.Run(observing_app(), 3, runner=INLINE, strategy=strategy).rounds(1)
    least, most, mask = (x.tolist() for x in r.model.values())
    assert mask == [-np.inf, 0] and -5 < least[0] < -1 and 2 < most[0] < 10
    assert strategy == "fednova" or (least, most) == ([-3], [6])


def test_an_infinity_stays_if_any_client_keeps_it_and_none_may_be_new():
    start = f32(np.inf, 0)
    out = redpoll.aggregate([(f32(1, 1), 1), (f32(np.inf, 3), 1)], model=start).model
    assert out.tolist() == [np.inf, 2]
    for bad in f32(-np.inf, 0), f32(1, np.inf), f32(np.nan, 0):
        with pytest.raises(redpoll.BadUpdate):
            redpoll.aggregate([(bad, 1)], model=start)


def test_krum_does_not_choose_the_one_update_that_replaces_a_mask():
    updates = [f32(0, 1.1), *(f32(-np.inf, x) for x in (1, 1.2, 1.3, 0.9))]
    out = redpoll.aggregate([(x, 1) for x in updates], "krum:faulty=1", model=f32(-np.inf, 0))
    assert out.model[0] == -np.inf


def test_secure_says_that_it_cannot_replace_infinities():
    run = redpoll.Run(observing_app(), 3, runner=INLINE, secure=True, retries=0)
    with pytest.raises(redpoll.RoundFailed, match=r"Under secure.*an infinity must stay"):
        list(run.rounds(1))
