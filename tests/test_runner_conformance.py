"""What a run does under every runner. A new runner joins `Deployment`, and must pass these."""

import signal
from pathlib import Path

import numpy as np
import pytest
import redpoll
from helpers import bits, f32, history, is_alive, wait_until
from runners import Deployment

# A test gives the lines that hooks execute first, in the config. In `train` they may set `result`.
APP = """
    import ctypes, os, random, subprocess, time
    from pathlib import Path
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(ctx.config.get("size", 1), np.float32)})

    def note(ctx, name, *words):
        path = Path(ctx.config["folder"], name)
        with path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\\n")
        return len(path.read_text().splitlines())

    def hang(ctx):
        note(ctx, "hanging", os.getpid(), subprocess.Popen(["sleep", "200"]).pid)
        time.sleep(200)

    def read_the_data():
        raise KeyError("no such patient")

    def execute(hook, ctx, **names):
        names |= globals() | {"ctx": ctx}
        exec(ctx.config.get(hook, ""), names)
        return names

    @app.setup
    def setup(ctx):
        if not ctx.is_coordinator:
            note(ctx, "setups", os.getpid())
            execute("setup", ctx)
        return os.getpid()

    @app.train
    def train(model, ctx):
        note(ctx, "calls", ctx.round, ctx.client, os.getpid(), ctx.cache)
        metrics = {}
        names = execute("train", ctx, model=model, metrics=metrics)
        if "result" in names:
            return names["result"]
        model["w"] += ctx.index
        return redpoll.Update(model, ctx.index + 1, metrics)

    @app.evaluate
    def evaluate(model, ctx):
        return execute("evaluate", ctx, model=model).get("result")

    @app.test
    def test(model, ctx):
        return execute("test", ctx, model=model).get("result", {})
"""
EVERYONE = ["0", "1", "2"]
SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in ("dask", "store", "fleet")]


@pytest.fixture(scope="module", params=["local", *SLOW])
def deployment(request, tmp_path_factory):
    # Without the flag, a real worker tells only the type of a failure.
    folder, flags = tmp_path_factory.mktemp(request.param), ["--send-tracebacks"]
    with Deployment(request.param, folder, APP, flags) as deployment:
        yield deployment


@pytest.fixture
def new_run(deployment, tmp_path):
    """Makes a run of three clients. Each adds its index to the model, with index + 1 samples."""

    def new_run(train="", *, clients=3, config=None, **settings):
        config = {"folder": str(tmp_path), "train": train, **(config or {})}
        return deployment.new_run(clients, config=config, **settings)

    yield new_run
    deployment.check_workers()


def notes(name):
    lines = Path(name).read_text().splitlines() if Path(name).exists() else []
    return [line.split() for line in lines]


def trained(round):
    return sorted(client for number, client, *_ in notes("calls") if int(number) == round)


def wait_for_the_end_of(name, seconds=60):
    """Waits until none of the processes that were noted under `name` is left."""
    assert notes(name)
    wait_until(lambda: not any(is_alive(pid) for pids in notes(name) for pid in pids), seconds)


def test_results_ctx_and_one_setup_in_each_process(new_run):
    fields = "ctx.client, ctx.index, ctx.round, ctx.clients, ctx.run_seed, ctx.device"
    record = f"note(ctx, 'seen', {fields}, ctx.config['a'], ctx.is_coordinator, ctx.seed)"
    score = "result = redpoll.Score(1 + (ctx.index == 2), {'w': model['w'][0] + ctx.index})"
    config = {"a": (1,), "evaluate": score}
    run = new_run(f"{record}; metrics['loss'] = ctx.index", config=config, seed=7)
    first, second = run.rounds(2)
    w = float(f32(8 / 6)[0])
    assert (first.number, first.clients, first.samples, first.failures) == (1, EVERYONE, 6, {})
    assert first.model == {"w": w}
    assert first.metrics == pytest.approx({"train.loss": 8 / 6, "evaluate.w": w + 1.25})
    assert first.client_metrics["0"] == {"train.loss": 0, "evaluate.w": w}
    assert first.distances == pytest.approx({"0": w, "1": w - 1, "2": 2 - w})
    assert second.model == run.model == redpoll.load("out/model.safetensors")
    assert [(x["round"], x["metrics"], x["clients"]) for x in history("out")] == [
        (r.number, r.metrics, r.clients) for r in (first, second)
    ]
    assert sorted(line[:-1] for line in notes("seen")) == [
        [name, name, round, "3", "7", "cpu", "(1,)", "False"] for name in EVERYONE for round in "12"
    ]
    assert len({line[-1] for line in notes("seen")}) == 6

    # Each process has run `setup` once, and its calls got the result.
    setups = [pid for [pid] in notes("setups")]
    assert len(set(setups)) == len(setups) <= 3
    assert all(pid == cache and pid in setups for *_, pid, cache in notes("calls"))


def test_state_is_kept_and_that_of_a_refused_update_is_rolled_back(new_run):
    train = (
        "ctx.state['rounds'] = [*ctx.state.get('rounds', []), ctx.round]\n"
        "metrics['sum'] = sum(ctx.state['rounds'])\n"
        "if ctx.round in (2, 3) and ctx.index == 1: model['w'] += np.nan"
    )
    forget = {"evaluate": "ctx.state.clear()"}
    *_, last = new_run(train, clients=2, config=forget, quorum=0.5).rounds(4)
    assert last.client_metrics == {"0": {"train.sum": 10}, "1": {"train.sum": 5}}


MISDEEDS = {
    "read_the_data()": ["Traceback", "in read_the_data", "KeyError: 'no such patient'"],
    "input()": ["EOFError"],
    "exit(3)": ["SystemExit: 3"],
    "model['w'] += np.nan": ["its update is refused: tensor w holds a NaN"],
    "model['w'] = np.zeros(2, 'f')": ["refused: tensor w has shape [2], expected [1]"],
    "model['w'] = np.zeros(10**6, 'f')": ["refused: tensor w has shape [1000000], expected [1]"],
    "model['extra'] = np.zeros(1)": ["its update is refused"],
    "result = model, 0": ["positive integer"],
    "result = model": ["a pair (model, samples), not a dict"],
    "ctx.state.update(f=print)": ['ctx.state["f"] is a builtin'],
}
CRASHES = {
    "os._exit(3)": ["crashed twice", "exit status: 3"],
    "os.kill(os.getpid(), 9)": ["crashed twice", "SIGKILL"],
    "ctypes.string_at(0)": ["crashed twice", "SIGSEGV", "app.py"],
}


@pytest.mark.slow
def test_a_client_fails_alone_and_is_named_with_its_cause(new_run, caplog):
    deeds = MISDEEDS | CRASHES
    train = f"model['w'][:] = 0\nif ctx.index == 1: exec({[*deeds, '']}[ctx.round - 1])"
    *rounds, last = new_run(train, quorum=0.6).rounds(len(deeds) + 1)
    for r, line, deed in zip(rounds, history("out")[:-1], deeds, strict=True):
        assert (r.clients, list(r.failures), r.model) == (["0", "2"], ["1"], {"w": 1.5})
        assert all(cause in r.failures["1"] for cause in deeds[deed]), r.failures
        assert line["failures"] == r.failures
        assert trained(r.number) == (["0", "1", "1", "2"] if deed in CRASHES else EVERYONE)
    assert (last.clients, last.failures) == (EVERYONE, {})
    assert "client 1" in caplog.text


def test_one_crash_is_forgiven(new_run):
    (r,) = new_run("if ctx.index == 1 and note(ctx, 'tries') == 1: os._exit(1)").rounds(1)
    assert (r.clients, r.failures, trained(1)) == (EVERYONE, {}, ["0", "1", "1", "2"])


def test_sitting_out_is_no_failure_and_a_failed_evaluation_costs_no_training(new_run):
    run = new_run("if (ctx.round, ctx.index) == (1, 1): result = None")
    rounds = run.rounds(2)
    r = next(rounds)
    assert (r.clients, r.failures, r.model) == (["0", "2"], {}, {"w": 1.5})

    run.config["evaluate"] = "result = 1 / ctx.index and redpoll.Score(1, {'x': 1})"
    run.config["test"] = "read_the_data()"
    [r] = rounds
    assert (r.clients, r.metrics) == (EVERYONE, {"evaluate.x": 1})
    assert r.failures.keys() == {"0", "coordinator"}
    assert "in evaluate" in r.failures["0"] and "no such patient" in r.failures["coordinator"]


def test_a_deadline_ends_a_hang_with_its_children_and_the_next_round_works(new_run):
    train = (
        "ctx.state['calls'] = metrics['calls'] = ctx.state.get('calls', 0) + 1\n"
        "if (ctx.round, ctx.index) == (1, 1): hang(ctx)"
    )
    rounds = new_run(train, quorum=0.5, deadline=3, evaluate_every=0).rounds(2)
    first = next(rounds)
    assert (first.clients, first.failures) == (["0", "2"], {"1": "it missed the deadline of 3 s"})
    wait_for_the_end_of("hanging")
    [second] = rounds
    assert (second.clients, second.failures) == (EVERYONE, {})
    assert [second.client_metrics[name]["train.calls"] for name in EVERYONE] == [2, 1, 2]


def test_without_a_quorum_nothing_is_committed_and_a_retry_asks_only_who_failed(new_run):
    train = "if ctx.index == 1 and note(ctx, 'tries') < 4: read_the_data()"
    run = new_run(train, retries=1)
    with pytest.raises(redpoll.RoundFailed, match=r"(?s)2 of 3.*client 1: Traceback") as caught:
        list(run.rounds(1))
    assert (caught.value.round, list(caught.value.failures), run.round) == (1, ["1"], 0)
    assert not Path("out/model.safetensors").exists()
    assert trained(1) == ["0", "1", "1", "2"]

    Path("calls").unlink()
    (r,) = new_run(train, retries=1).rounds(1)
    assert (r.number, r.clients, r.failures, trained(1)) == (1, EVERYONE, {}, ["0", "1", "1", "2"])


def test_a_client_that_changes_its_large_model_affects_no_other(new_run):
    size = 1_000_003
    train = (
        "assert (model['w'] == np.arange(model['w'].size) + ctx.round - 1).all()\n"
        "assert ctx.config['list'] == []\n"
        "model['w'] += 1; ctx.config['list'].append(1); result = model, 1"
    )
    run = new_run(train, model={"w": np.arange(size, dtype=float)}, config={"list": []})
    for r in run.rounds(3):
        r.model["w"][:] = -1
    assert (run.model["w"] == np.arange(size) + 3).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "cause"), [("1 / 0", "ZeroDivisionError"), ("os._exit(4)", "status: 4")]
)
def test_a_failed_setup_ends_the_run_with_its_cause(new_run, deployment, setup, cause):
    # A simulation's processes are all alike, but a real worker's setup fails only its own client.
    words = "could not start" if deployment.is_simulated else "client 0"
    with pytest.raises(redpoll.RunError, match=f"(?s){words}.*{cause}"):
        list(new_run(clients=1, config={"setup": setup}).rounds(1))
    assert not notes("calls")


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits(new_run, deployment):
    train = (
        "ctx.state['sum'] = ctx.state.get('sum', 0) + random.random()\n"
        "model['w'] += np.random.rand(5) + ctx.state['sum']"
    )
    settings = {"config": {"size": 5}, "strategy": "fedadam", "fraction": 0.6}
    run = new_run(train, **settings)
    rounds = run.rounds(5)
    next(rounds), next(rounds), rounds.close()
    wait_for_the_end_of("setups")
    resumed = list(new_run(train, **settings).rounds(5))
    settings |= {"config": dict(run.config), "runner": redpoll.LocalRunner(0)}
    whole = list(redpoll.Run(deployment.app, EVERYONE, **settings).rounds(5))
    assert [(r.number, r.clients, bits(r.model)) for r in resumed] == [
        (r.number, r.clients, bits(r.model)) for r in whole[2:]
    ]


@pytest.mark.slow
def test_ctrl_c_ends_the_calls_with_their_children_and_the_workers_serve_on(
    new_run, deployment, tmp_path
):
    later = new_run(clients=2)
    flags = ["--clients=0,1", "--rounds=1", f"--out={tmp_path}/stopped", deployment.runner_flag()]
    config = [f"--config=folder={tmp_path}", "--config=train=hang(ctx)"]
    run = deployment.start("run", "app.py", *flags, *config)
    wait_until(lambda: notes("hanging"))
    run.popen.send_signal(signal.SIGINT)
    run.ends(130, 20)
    wait_for_the_end_of("hanging")
    assert [r.clients for r in later.rounds(1)] == [["0", "1"]]


@pytest.mark.slow
def test_a_finished_run_leaves_no_process_of_its_app(new_run):
    list(new_run(clients=1).rounds(1))
    wait_for_the_end_of("setups")
