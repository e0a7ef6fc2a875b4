"""Nested models, with the arrays of NumPy, PyTorch and JAX, wherever a model goes."""

import collections
import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import redpoll
import safetensors
import safetensors.numpy
import torch
from helpers import command, f32, history, python, write
from hypothesis import given
from hypothesis import strategies as st
from runners import Deployment

Pair = collections.namedtuple("Pair", "scale shift")
INLINE = redpoll.LocalRunner(0)


def nested(x, make=np.asarray):
    def full(*shape):
        return make(np.full(shape, x, np.float32))

    return {
        "layers": [{"kernel": full(2, 3), "bias": None}, Pair(full(3), (full(), "relu"))],
        7: collections.OrderedDict(depth=2, table=full(2), empty={}),
    }


def spelt(value):
    """All that a value is, its types too, in a form that == compares."""
    if isinstance(value, dict):
        return type(value), [(key, spelt(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelt(item) for item in value]
    if hasattr(value, "dtype"):
        return type(value), str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()
    return type(value), value


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy, jnp.asarray])
def test_the_mean_comes_back_in_the_references_form(make):
    out = redpoll.aggregate([(nested(1, make), 3), (nested(5), 1)]).model
    assert spelt(out) == spelt(nested(2, make))


leaves = st.none() | st.integers(0, 3) | st.just("text") | st.just(b"\0") | st.just(f32(1, 2))
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b", "", "é", 4]), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(trees)
def test_any_nesting_survives_aggregation_a_snapshot_and_a_file(tree):
    model = {"w": f32(3), "rest": tree}
    aggregator = redpoll.Aggregator()
    aggregator.contribute("a", model, 1)
    out = redpoll.Aggregator.restore(aggregator.snapshot()).aggregate().model
    redpoll.save(out, "a.safetensors")
    assert spelt(out) == spelt(model) == spelt(redpoll.load("a.safetensors"))


def varied(value, draw):
    """`value` with other elements, keys in any order, and now and then another part."""
    if not draw(st.integers(0, 11)):
        return draw(trees | st.sampled_from([False, 0.0, f32(1), torch.ones(2), np.ones(2)]))
    if isinstance(value, dict):
        return {key: varied(value[key], draw) for key in draw(st.permutations(list(value)))}
    if isinstance(value, list | tuple):
        items = [varied(item, draw) for item in value]
        return Pair(*items) if isinstance(value, Pair) else type(value)(items)
    return value + draw(st.integers(0, 99)) if isinstance(value, np.ndarray) else value


@given(trees, st.data())
def test_updates_together_give_what_they_give_one_by_one(tree, data):
    first = {"v": f32(3), "w": f32(4), "rest": tree}
    updates = [(first, 1), *((varied(first, data.draw), n) for n in (1, 2))]
    aggregator = redpoll.Aggregator()
    try:
        for peer, update in zip("abc", updates, strict=True):
            aggregator.contribute(peer, *update)
    except redpoll.BadUpdate:
        with pytest.raises(redpoll.BadUpdate):
            redpoll.aggregate(updates)
    else:
        assert spelt(redpoll.aggregate(updates).model) == spelt(aggregator.aggregate().model)


@pytest.mark.parametrize("strategy", ["fedadam", "median", "krum", "trimmed-mean"])
def test_a_strategy_gives_what_it_gives_for_the_same_tensors_flat(strategy):
    def result(form):
        updates = [(form(x), 1) for x in (1, 2, 7)]
        return redpoll.aggregate(updates, strategy, model=form(0)).model

    flat = result(lambda x: {"kernel": nested(x)["layers"][0]["kernel"]})
    assert result(nested)["layers"][0]["kernel"].tobytes() == flat["kernel"].tobytes()


def test_a_server_optimiser_leaves_flaxs_batch_statistics_to_the_mean():
    def model(x):
        return {"params": {"w": f32(x)}, "batch_stats": {"BatchNorm_0": {"var": f32(x)}}}

    out = redpoll.aggregate([(model(0.25), 1)], "fedavgm:lr=2", model=model(1)).model
    assert out["params"]["w"] == -0.5 and out["batch_stats"]["BatchNorm_0"]["var"] == 0.25


def test_a_parameter_that_is_called_mean_is_no_statistic():
    def model(x):
        both = {"mean": f32(x), "var": f32(x)}
        return {"norm": both, "head": {"mean": f32(x)}, "params": {"prior": both}}

    out = redpoll.aggregate([(model(0.25), 1)], "fedavgm:lr=2", model=model(1)).model
    assert out["norm"] == {"mean": 0.25, "var": 0.25}
    assert [out["head"]["mean"], *out["params"]["prior"].values()] == [-0.5] * 3


def test_a_strategy_of_ones_own_gets_and_gives_the_form():
    @redpoll.strategies.register("last-of-nested")
    def last(model, updates, state, round):
        assert spelt(model) == spelt(nested(0))
        return jax.tree.map(lambda x: x, {"layers": updates[-1].model["layers"]}) | {7: model[7]}

    out = redpoll.aggregate([(nested(1), 1), (nested(4), 1)], "last-of-nested", model=nested(0))
    assert out.model["layers"][1].scale.tolist() == [4, 4, 4] and out.model[7]["depth"] == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m[7].update(depth=3), "entry 7.depth is 3, expected 2"),
        (lambda m: m[7].update(depth=2.0), "entry 7.depth is 2.0, expected 2"),
        (lambda m: m[7].pop("depth"), "entry 7.depth is missing"),
        (lambda m: m.update(epoch=1), "entry epoch is not expected"),
        (lambda m: m["layers"][0].update(bias=f32(1)), "tensor layers.0.bias is not expected"),
        (lambda m: m[7].update(table=f32(1)), r"tensor 7.table has shape \[1\], expected \[2\]"),
        (lambda m: m[7].update(table=f32(1, np.nan)), "tensor 7.table holds a NaN"),
        (lambda m: m[7].update(table={1.5}), "tensor 7.table is a set"),
        (lambda m: m.update({"7.table": f32(1, 1)}), "tensor 7.table comes twice"),
        (
            lambda m: m.update(old=(x := jnp.ones(1)), _=x.delete()),
            "old is a JAX array that has been",
        ),
        (lambda m: m.update(key=jax.random.key(0)), "key is a random key.*key_data"),
        (lambda m: m.update(ids=list(range(100_001))), "more than 100000 entries"),
        (lambda m: m.update(blob=bytes(33 << 20)), "more than 32 MiB"),
    ],
)
def test_what_differs_from_the_reference_is_named(change, cause):
    change(other := nested(1))
    with pytest.raises(redpoll.BadUpdate, match=cause):
        redpoll.aggregate([(nested(1), 1), (other, 1)])


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.pt"])
def test_a_file_has_dotted_names_and_restores_the_form(name):
    # A key that would be taken for a wrapper in somebody else's PyTorch file.
    redpoll.save({"model": nested(1), "scale": f32(2)}, name)
    make = torch.from_numpy if name == "a.pt" else np.asarray
    expected = {"model": nested(1, make), "scale": make(f32(2))}
    assert spelt(redpoll.load(name)) == spelt(expected)
    assert isinstance(redpoll.load(name, framework="jax")["scale"], jax.Array)
    if name == "a.pt":
        assert torch.load(name, weights_only=True)["model"]["layers"][1]["scale"].sum() == 3
    else:
        plain = np.load(name) if name == "a.npz" else safetensors.numpy.load_file(name)
        assert plain["model.layers.1.shift.0"] == 1 and len(plain) == 5


@pytest.mark.parametrize("name", ["a.npz", "a.pt"])
def test_a_zip_file_has_room_for_the_form_of_a_large_model(name):
    layer = {part: {"kernel": f32(1), "bias": f32(2)} for part in ("attention", "feed_forward")}
    model = {f"encoder_layer_{n}": layer for n in range(3000)}
    redpoll.save(model, name)
    assert spelt(redpoll.load(name, framework="numpy")) == spelt(model)


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam"])
def test_a_run_of_a_named_tuple_goes_on_as_the_first_release_stored_it(strategy):
    def play(kind, out, last):
        app = redpoll.App()
        app.init(lambda ctx: kind((f32(0), f32(1, 1))))
        app.train(lambda model, ctx: (tuple(x + 1 for x in model), 1))
        run = redpoll.Run(app, 2, out=out, runner=INLINE, strategy=strategy, buffers=[1])
        return list(run.rounds(last))[-1].model

    # That release took a named tuple for a plain one.
    play(tuple, "old", 1)
    expected = play(tuple, "plain", 2)
    assert spelt(play(Pair._make, "old", 2)) == spelt(expected)
    assert spelt(play(Pair._make, "new", 2)) == spelt(Pair(*expected))


def test_the_command_combines_nested_files():
    redpoll.save(nested(1), "a.safetensors")
    redpoll.save(nested(3), "b.npz")
    command("aggregate", "a.safetensors", "b.npz", "-o", "mean.safetensors")
    assert spelt(redpoll.load("mean.safetensors")) == spelt(nested(2))
    assert "layers.1.scale" in command("inspect", "mean.safetensors")


def test_a_form_that_does_not_fit_its_file_is_refused():
    redpoll.save(nested(1), "a.safetensors")
    with safetensors.safe_open("a.safetensors", "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file("a.safetensors")
    safetensors.numpy.save_file(tensors, "sorted.safetensors", metadata)
    assert spelt(redpoll.load("sorted.safetensors")) == spelt(nested(1))
    safetensors.numpy.save_file(tensors | {"new": f32(1)}, "b.safetensors", metadata)
    with pytest.raises(redpoll.BadFile, match=r"redpoll.form.*tensor new has no place"):
        redpoll.load("b.safetensors")


def test_a_flat_model_has_no_form_in_its_files():
    state = torch.nn.BatchNorm1d(2).state_dict()
    redpoll.save(state, "a.safetensors")
    redpoll.save(dict(state), "b.safetensors")
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()
    redpoll.save(state, "a.npz")
    with zipfile.ZipFile("a.npz") as archive:
        assert archive.comment == b""


def test_loading_imports_no_module_that_a_file_names_and_no_framework():
    write("trap.py", "open('sprung', 'w')")
    Trap = collections.namedtuple("Trap", "w", module="trap.inner")
    redpoll.save({"state": Trap(jnp.ones(2))}, "a.safetensors")
    printed = python("""
        import sys, redpoll
        model = redpoll.aggregate([("a.safetensors", 1)]).model
        redpoll.save(model, "b.safetensors")
        print(model["state"].w, {"jax", "torch", "trap"} & set(sys.modules))
    """)
    assert printed == "[1. 1.] set()\n" and not Path("sprung").exists()
    assert type(redpoll.load("b.safetensors")["state"]) is Trap


def test_64_bits_are_not_rounded_for_jax():
    redpoll.save({"w": np.float64([1 + 2**-40])}, "a.safetensors")
    assert redpoll.load("a.safetensors", framework="jax")["w"][0] == 1 + 2**-40


def test_the_mapper_keeps_and_reduces_them():
    def value(x, make=jnp.asarray):
        return {"layers": nested(x, make)["layers"]}

    mapper = redpoll.Mapper("models", "store")
    mapper.map(value(1), "a")
    mapper.map(value(3, np.asarray), "b")
    assert spelt(mapper.get("a")) == spelt(value(1))
    assert spelt(mapper.reduce("mean")) == spelt(value(2))
    assert spelt(mapper.all_reduce(value(5), peers=1)) == spelt(value(5))
    mapper.map({"layers": [value(5)["layers"][0], (f32(5, 5, 5), (np.float32(5), "gelu"))]}, "c")
    with pytest.raises(redpoll.BadUpdate, match=r'\["layers"\]\[1\]\[1\]\[1\] is a string'):
        mapper.reduce("mean")
    mapper.map({"layers": [value(5)["layers"][0], (f32(5, 5, 5), (np.float32(5), "relu"))]}, "c")
    assert spelt(mapper.reduce("mean")) == spelt(value(3))


def optax_app():
    app, optimiser = redpoll.App(), optax.chain(optax.clip(1), optax.adam(0.1))
    app.init(lambda ctx: {"dense": Pair(jnp.ones(3), jnp.zeros(()))})

    @app.train
    def train(params, ctx):
        before = ctx.state.get("optimiser", optimiser.init(params))
        # JAX refuses two trees whose named tuples are of different classes.
        jax.tree.map(lambda *_: 0, before, optimiser.init(params))
        gradient = jax.tree.map(lambda x: x - ctx.index - 2, params)
        change, ctx.state["optimiser"] = optimiser.update(gradient, before)
        count = ctx.state["optimiser"][1][0].count
        return redpoll.Update(optax.apply_updates(params, change), 1, {"count": count}, change)

    return app


def test_an_optax_state_goes_on_in_a_run_that_is_resumed():
    def play(out, last):
        run = redpoll.Run(optax_app(), 2, out=out, runner=INLINE, strategy="fedadam")
        list(run.rounds(last))
        return run.model

    play("resumed", 2)
    assert spelt(play("resumed", 3)) == spelt(whole := play("whole", 3))
    assert type(whole["dense"]) is Pair and isinstance(whole["dense"].scale, jax.Array)
    assert [line["metrics"]["train.count"] for line in history("resumed")] == [1, 2, 3]


@pytest.mark.parametrize("secure", [None, True])
def test_a_round_hook_and_masks_keep_the_form(secure):
    app = optax_app()

    @app.round
    def own(model, server):
        replies = server.train(model)
        server.state["change"] = change = replies.sum()
        assert type(change["dense"]) is Pair and isinstance(change["dense"].scale, jax.Array)
        return replies.aggregate()

    for last in 1, 2:
        run = redpoll.Run(app, 3, out="out", runner=INLINE, secure=secure)
        list(run.rounds(last))
    assert type(run.model["dense"]) is Pair and isinstance(run.model["dense"].shift, jax.Array)
    assert np.allclose(run.model["dense"].scale, 1.2, atol=0.01)


APP = """
    import collections
    import numpy as np
    import redpoll

    Block = collections.namedtuple("Block", "kernel turn")
    app = redpoll.App()
    app.init(lambda ctx: {"layers": [Block(np.zeros(3, "f"), np.complex64([1j])), None], "x": 1})

    @app.train
    def train(model, ctx):
        layer = model["layers"][0]
        assert type(layer) is Block and type(ctx.state.setdefault("last", layer)) is Block
        model["layers"][0] = Block(layer.kernel + ctx.index, layer.turn * 1j)
        return model, 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "secure"), [("store", None), ("fleet", None), ("fleet", True)])
def test_real_workers_give_the_file_of_a_simulation(kind, secure):
    flags = ["--save-model={run}.safetensors", "--audit=audit.jsonl"]
    with Deployment(kind, ".", APP, flags) as deployment:
        run = deployment.new_run(3, secure=secure)
        list(run.rounds(2))
        list(redpoll.Run(deployment.app, 3, out="sim", runner=INLINE, secure=secure).rounds(2))
    [layer, nothing] = run.model["layers"]
    assert (layer.kernel.tolist(), layer.turn.tolist(), nothing) == ([2, 2, 2], [-1j], None)
    files = ["sim/model.safetensors", "out/model.safetensors", *Path().glob("*.safetensors")]
    assert len(files) > 2 and len({Path(file).read_bytes() for file in files}) == 1
    lines = map(json.loads, Path("audit.jsonl").read_text().splitlines())
    hashes = {line.get("asked", {}).get("model_sha256") for line in lines}
    assert history("out")[0]["model_sha256"] in hashes


@pytest.mark.slow
def test_a_state_imports_optax_for_its_classes_and_no_other_module():
    write("trap.py", "open('sprung', 'w')")
    code = """
        import collections, numpy as np, redpoll
        app = redpoll.App()

        @app.train
        def train(model, ctx):
            import optax
            assert type(ctx.state.setdefault("trace", optax.TraceState(1))) is optax.TraceState
            if ctx.round == 1:
                ctx.state["sent"] = collections.namedtuple("Trap", "w", module="trap.inner")(2)
            assert ctx.state["sent"].w == 2
            return model, 1

        run = redpoll.Run(app, 1, model=np.ones(1), out="out", runner=redpoll.LocalRunner(0))
        print([r.number for r in run.rounds(run.round + 1)])
    """
    assert [python(code), python(code)] == ["[1]\n", "[2]\n"] and not Path("sprung").exists()


def test_a_value_may_have_many_unknown_named_tuples_but_not_of_too_many_classes():
    def unknown(name):
        return {f"redpoll.named_tuple {name}(w)": (1,)}

    with redpoll.Mapper("many", "store") as mapper:
        mapper.map([unknown("Unknown")] * 50_000, "a")
        assert sum(it.w for it in mapper.get("a")) == 50_000
        mapper.map([unknown(f"Unknown{n}") for n in range(1025)], "a")
        with pytest.raises(redpoll.BadValue, match="over 1024 classes of named tuple"):
            mapper.get("a")


def test_a_named_tuple_is_added_to_a_plain_one():
    app, totals = redpoll.App(), []
    app.query(lambda _, ctx: (1, 2) if ctx.index else Pair(3, 4), name="pair")

    @app.round
    def own(model, server):
        totals.append(server.ask("pair").sum())
        return model

    list(redpoll.Run(app, 3, model=f32(0), runner=INLINE).rounds(1))
    assert totals == [(5, 8)] and type(totals[0]) is Pair
