"""The ways in which a ServerApp's own code can play the rounds, and resume them."""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from flower_runs import small_project, under_flower, under_redpoll, warnings
from helpers import history
from redpoll.compat import _flower_journal

CLIENT = """
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()

def reply(message, context, **records):
    index = context.node_config["partition-id"]
    if message.content.get("config", {}).get("fails") in (index, "all"):
        raise ValueError("no data today")
    metrics = MetricRecord({"num-examples": 1 + index, "train_loss": 1 / (1 + index)})
    return Message(RecordDict({"metrics": metrics, **records}), reply_to=message)

@app.train()
def train(message, context):
    [w], index = message.content["arrays"].to_numpy_ndarrays(), context.node_config["partition-id"]
    step = message.content["config"].get("step", 1) * (1 + index)
    return reply(message, context, arrays=ArrayRecord([w / 2 + step]))

@app.train("count")
def count(message, context):
    context.state["count"] = MetricRecord({"n": context.state.get("count", {"n": 0})["n"] + 1})
    return reply(message, context, count=context.state["count"])

@app.evaluate()
def evaluate(message, context):
    return reply(message, context)

@app.evaluate("describe")
def describe(message, context):
    note = ConfigRecord({"text": f"group {message.metadata.group_id}", "raw": [b"\\0"]})
    return reply(message, context, note=note, echo=message.content["arrays"])

@app.query("remember")
def remember(message, context):
    context.state["seen"] = ConfigRecord({"it": True})
    return reply(message, context)
"""

HEAD = """
import collections, json, random, threading
from pathlib import Path
import numpy as np
from flwr.app import *
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *
app = ServerApp()

def save(value):
    Path("result.json").write_text(json.dumps(value))

def first():
    return ArrayRecord([np.zeros(2)])

def numbers(arrays):
    return arrays["0"].numpy().tolist()

class Stepping(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        with open("configured", "a") as file:
            file.write(f"{server_round} ")
        config["step"] = float(self.step(server_round))
        return super().configure_train(server_round, arrays, config, grid)

    def step(self, server_round):
        return 1

@app.main()
def main(grid, context):
    rounds = context.run_config["num-server-rounds"]
    random.seed(1), np.random.seed(1)
"""
SEND = "grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[0], {!r})]{})"
START = "save(numbers({}.start(grid, first(), rounds).arrays))"


def server(main):
    return HEAD + textwrap.indent(textwrap.dedent(main), "    ")


@pytest.fixture
def play(capfd):
    def play(main, *flags, clients=3, rounds=3, status=0, project=None):
        folder = small_project(*project or (CLIENT, server(main)))
        flags = [f"--clients={clients}", f"--rounds={rounds}", "--out=out", *flags]
        return under_redpoll(capfd, "run", folder, *flags, status=status)

    return play


def result():
    saved = json.loads(Path("result.json").read_text())
    Path("result.json").unlink()
    return saved


def flowers_result(rounds=3, clients=3):
    under_flower("project", clients, rounds)
    return result()


def model():
    return redpoll.load("out/model.safetensors")["0"].tolist()


STRATEGIES = {
    "one that we lack": START.format("QFedAvg(0.1)"),
    "from scratch": """
        class Largest(Strategy):
            def configure_train(self, server_round, arrays, config, grid):
                for index, node in enumerate(grid.get_node_ids()):
                    own = ConfigRecord({"step": server_round * index})
                    yield Message(RecordDict({"arrays": arrays, "config": own}), node, "train")

            def aggregate_train(self, server_round, replies):
                return max((it.content["arrays"] for it in replies), key=numbers), None

            def configure_evaluate(self, *arguments): return []
            def aggregate_evaluate(self, *arguments): return None
            def summary(self): pass
        save(numbers(Largest().start(grid, first(), rounds).arrays))
    """,
    "a wrapper": """
        class Halved(Strategy):
            def __init__(self, inner): self.inner = inner
            def configure_train(self, *arguments): return self.inner.configure_train(*arguments)
            def configure_evaluate(self, *arguments): return []
            def aggregate_evaluate(self, *arguments): return None
            def summary(self): pass

            def aggregate_train(self, *arguments):
                arrays, metrics = self.inner.aggregate_train(*arguments)
                return ArrayRecord([arrays["0"].numpy() / 2]), metrics
        inner = FedAvgM(server_momentum=0.5, fraction_train=0.7)
        save(numbers(Halved(inner).start(grid, first(), rounds).arrays))
    """,
    "a start around Flower's": """
        class Doubled(FedYogi):
            def start(self, *positional, **named):
                result = super().start(*positional, **named)
                result.arrays = ArrayRecord([result.arrays["0"].numpy() * 2])
                return result
        save(numbers(Doubled().start(grid, first(), rounds).arrays))
    """,
    "a query first": """
        asked = [Message(RecordDict(), node, "train.count") for node in grid.get_node_ids()]
        total = sum(it.content["metrics"]["num-examples"] for it in grid.send_and_receive(asked))
        config = ConfigRecord({"step": total})
        save(numbers(FedAdam().start(grid, first(), rounds, train_config=config).arrays))
    """,
    "a start for each round": """
        arrays = first()
        for number in range(rounds):
            config = ConfigRecord({"step": np.random.rand()})
            arrays = FedAvg().start(grid, arrays, 1, train_config=config).arrays
        save(numbers(arrays))
    """,
}


@pytest.mark.parametrize("case", STRATEGIES)
def test_a_strategy_gives_flowers_result(play, case):
    assert not warnings(play(STRATEGIES[case]))
    assert result() == model() == flowers_result() and len(history("out")) == 3
    assert not warnings(play(STRATEGIES[case], rounds=5))
    assert result() == model() == flowers_result(5) and len(history("out")) == 5


# What a strategy keeps, how a round takes its step from that, and whether a snapshot can hold it.
STATES = {
    "generator": ("np.random.default_rng(1)", "self.kept.normal()", True),
    "global generators": ("None", "random.random() + np.random.rand()", True),
    "array": ("np.ones(2, 'f')", "np.multiply(self.kept, 1.1, out=self.kept)[0]", True),
    "window": (
        "collections.deque(maxlen=2)",
        "self.kept.append(np.float32(n / 3)) or sum(self.kept)",
        True,
    ),
    "groups": (
        "{}",
        "self.kept.setdefault('by', collections.defaultdict(list))[n % 2, 2**70].append(n) or "
        "len(str(self.kept))",
        True,
    ),
    "one list under two names": (
        "{}",
        "self.kept.setdefault('a', []).append(n) or len(self.kept.setdefault('b', self.kept['a']))",
        True,
    ),
    "closure": ("None", "outer.append(n) or sum(outer)", True),
    "class": ("None", "setattr(Own, 'total', getattr(Own, 'total', 0) + n) or Own.total", True),
    "a view of an array": (
        "{'all': np.ones(2)}",
        "np.add(part := self.kept.setdefault('part', self.kept['all'][:1]), n, out=part)[0] "
        "+ self.kept['all'][0]",
        False,
    ),
    "iterator": ("iter(range(9))", "next(self.kept)", False),
    "a later iterator": ("{}", "next(self.kept.setdefault('it', iter(range(9))))", False),
}
WITH_STATE = """
outer = []
class Own(Stepping):
    def step(self, n):
        return {1}
strategy = Own()
strategy.kept = {0}
save([numbers(strategy.start(grid, first(), rounds).arrays), outer])
"""


@pytest.mark.parametrize("case", STATES)
def test_a_strategys_state_survives_a_resume(play, case):
    for rounds in (2, 3, 4):
        assert not warnings(play(WITH_STATE.format(*STATES[case]), rounds=rounds))
    # What no snapshot can hold comes back by a replay of the strategy's own steps.
    played = "1 2 3 4 " if STATES[case][2] else "1 2 1 2 3 1 2 3 4 "
    assert Path("configured").read_text() == played
    assert result() == flowers_result(4)


def test_state_in_a_module_that_a_function_imports_survives_a_resume(play):
    main = WITH_STATE.format("None", "count(n)").replace(
        "outer = []",
        "outer = []\ndef count(n):\n    import math, tally\n    tally.n += n\n    return tally.n",
    )
    Path("project").mkdir(), Path("project/tally.py").write_text("n = 0")
    for rounds in (2, 4):
        assert not warnings(play(main, rounds=rounds))
    assert result() == flowers_result(4)


def test_state_that_can_be_neither_saved_nor_replayed_is_named(play, monkeypatch):
    monkeypatch.setattr(_flower_journal, "_MOST_BYTES", 100)
    main = WITH_STATE.format("iter(range(9))", "next(self.kept) + (outer.append(n) or 0)")
    [warning] = warnings(play(main, rounds=2))
    assert "strategy.kept can't be saved" in warning
    assert warnings(play(main)) == ["what earlier rounds have changed in strategy.kept is lost"]
    assert result()[1] == [1, 2, 3]


def test_an_array_that_starts_otherwise_on_a_resume_is_named(play):
    main = WITH_STATE.format("np.random.default_rng().random(2)", "self.kept[0]")
    play(main, rounds=1)
    [warning] = warnings(play(main))
    assert "strategy.kept has other values" in warning


BY_HAND = """
arrays, nodes = first(), grid.get_node_ids()
for number in range(rounds):
    content = RecordDict({{"arrays": arrays, "config": ConfigRecord({{"step": {step}}})}})
    ids = [grid.push_messages([Message(content, node, "train")])[0] for node in {nodes}]
    arrays = grid.pull_messages(ids)[-1].content["arrays"]
save(numbers(arrays))
"""


def test_a_loop_that_trains_by_hand(play):
    main = BY_HAND.format(step=1, nodes="nodes")
    play(main, rounds=2)
    [warning] = warnings(play(main))
    assert "trained with no strategy, so --out does not have its model" in warning
    assert result() == [3 + 3 / 2 + 3 / 4] * 2
    assert [line["clients"] for line in history("out")] == [["0", "1", "2"]] * 3


def test_a_replay_that_takes_another_course_says_so(play):
    play(BY_HAND.format(step="rounds", nodes="nodes"), rounds=1)
    assert "would now send other contents" in play(BY_HAND.format(step="rounds", nodes="nodes"))
    printed = play(BY_HAND.format(step=1, nodes="nodes[1:]"), rounds=4, status=1)
    assert "does not send to the same nodes" in printed and len(history("out")) == 3


def test_a_loop_with_too_many_replies_to_replay_refuses_to_resume(play, monkeypatch):
    monkeypatch.setattr(_flower_journal, "_MOST_BYTES", 100)
    main = BY_HAND.format(step=1, nodes="nodes")
    assert "can no longer be resumed" in play(main, rounds=2)
    assert "were too large to keep" in play(main, status=1)


def test_named_actions_and_whole_replies(play):
    main = """
        a, b, _ = grid.get_node_ids()
        content = RecordDict({"arrays": ArrayRecord([np.array(["text"])])})
        sent = [(a, "train.count"), (a, "train.count"), (b, "evaluate.describe"), (5, "train")]
        sent = [Message(content, node, kind, group_id="g") for node, kind in sent]
        *counts, described, absent = replies = grid.send_and_receive(sent)
        assert [it.metadata.reply_to_message_id for it in replies] == [
            it.metadata.message_id for it in sent
        ]
        assert described.metadata.src_node_id == b and described.content["note"]["raw"] == [b"\\0"]
        echo, text = numbers(described.content["echo"]), described.content["note"]["text"]
        save([[it.content["count"]["n"] for it in counts], echo, text, absent.error.reason])
    """
    play(main, rounds=1)
    assert result() == [[1, 2], ["text"], "group g", "the run has no such node"]


ERRORS = """
class Own(FedAvg):
    def aggregate_{0}(self, server_round, replies):
        save([it.has_error() and "no data today" in it.error.reason for it in replies])
        return super().aggregate_{0}(server_round, replies)
Own().start(grid, first(), rounds, {0}_config=ConfigRecord({{"fails": {1!r}}}))
"""


def test_a_failed_train_needs_the_quorum_and_then_reaches_the_strategy(play):
    assert "no data today" in play(ERRORS.format("train", 1), status=1)
    assert not Path("result.json").exists()
    play(ERRORS.format("train", 1), "--quorum=0.5")
    assert result() == [False, True, False] and list(history("out")[0]["failures"]) == ["1"]


@pytest.mark.parametrize(("fails", "seen"), [(1, [False, True, False]), ("all", [True] * 3)])
def test_a_failed_evaluation_costs_no_round(play, fails, seen):
    assert "no data today" in play(ERRORS.format("evaluate", fails), rounds=1)
    assert result() == seen and model() == pytest.approx([14 / 6] * 2)


def test_flags_that_apply_to_an_own_strategy(play):
    np.save("first.npy", np.full(2, 8.0))
    flags = ["--fraction=0.5", "--model=first.npy", "--max-samples=1"]
    assert not warnings(play(START.format("Stepping()"), *flags, clients=6, rounds=1))
    [line] = history("out")
    assert len(line["clients"]) == 3
    assert model() == pytest.approx([4 + np.mean([1 + int(x) for x in line["clients"]])] * 2)


def test_a_given_model_that_has_been_committed_as_round_0_is_the_first(play):
    np.save("first.npy", np.full(2, 8.0))
    play(START.format("Stepping()"), "--model=first.npy", "--evaluate-first", rounds=0)
    play(START.format("Stepping()"), rounds=1)
    assert model() == pytest.approx([4 + 14 / 6] * 2)


def test_a_given_model_outlasts_a_resume_before_its_strategy_starts(play):
    np.save("first.npy", np.full(2, 8.0))
    main = f"for _ in 'ab': {SEND.format('evaluate', '')}\nFedAvg().start(grid, first(), 1)"
    for rounds in (1, 2):
        play(main, "--model=first.npy", "--config=num-server-rounds=0", rounds=rounds)
    assert model() == pytest.approx([4 + 14 / 6] * 2)


@pytest.mark.slow
def test_a_site_is_refused_with_what_to_do():
    folder = small_project(CLIENT, server(STRATEGIES["from scratch"]))
    with Fleet() as fleet:
        run = fleet.run("--clients=1", "--rounds=1", app=folder)
        fleet.start("run", folder, "--join", fleet.join, "--clients=2", "--workers=0", "--out=site")
        assert "a site gives only their aggregate. Give --strategy" in run.ends(1)


def test_the_sample_follows_from_the_runs_seed(play):
    main = server(START.format("Stepping(fraction_train=0.3)")).replace("random.seed(1), ", "")

    def picked(seed, folder):
        play(None, f"--seed={seed}", clients=9, project=(CLIENT, main))
        return [line["clients"] for line in history(Path("out").rename(folder))]

    first = picked(1, "a")
    assert first == picked(1, "b") != picked(2, "c") and first[0] != first[1]


def test_keep_best_still_has_redpolls_evaluation(play):
    play(START.format("Stepping()"), "--keep-best=evaluate.train_loss:min", rounds=1)
    assert history("out")[0]["metrics"]["evaluate.train_loss"] == pytest.approx(0.5)
    assert Path("out/best.safetensors").exists()


@pytest.mark.parametrize(
    ("main", "flags", "lost"),
    [
        (SEND.format("query.remember", ""), [], "query remember changes context.state"),
        (SEND.format("evaluate", ", timeout=5"), [], "timeout of 5 s"),
        (SEND.format("evaluate", ""), ["--model=first.npy"], "--model is not used"),
        (STRATEGIES["from scratch"], ["--fraction=0.5"], "--fraction does not apply"),
        (START.format("FedXgbCyclic()"), ["--fraction=0.7"], "--fraction does not apply"),
        (START.format("Stepping()"), ["--evaluate-every=2"], "--evaluate-every applies only"),
        (f"for _ in 'ab': {SEND.format('evaluate', '')}", [], "round 1 has the rest"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_warning_names_what_does_not_apply(play, main, flags, lost):
    np.save("first.npy", np.zeros(2))
    [warning] = warnings(play(main, *flags, rounds=1))
    assert lost in warning


@pytest.mark.parametrize(
    ("main", "cause"),
    [
        (SEND.format("query.other", ""), "no query called other; it has flower.evaluate, remember"),
        ("grid.send_and_receive([1])", "sends Messages, and was given int"),
        (START.format("Stepping()") + "\nopen('no/folder')", "FileNotFoundError"),
        (
            "from concurrent.futures import ThreadPoolExecutor\n"
            "sent = [Message(RecordDict(), grid.get_node_ids()[0], 'evaluate')]\n"
            "with ThreadPoolExecutor() as pool: pool.submit(grid.send_and_receive, sent).result()",
            "from a second thread",
        ),
        (
            "import flwr.serverapp.strategy as all\n"
            "kind = vars(all)['Differential' + 'PrivacyServerSideFixedClipping'.strip()]\n"
            "grid.get_node_ids(), kind(FedAvg(), 0.1, 1.0, 2).start(grid, first())",
            "starts DifferentialPrivacyServerSideFixedClipping, which Redpoll can't run",
        ),
    ],
    ids=["query", "message", "after the rounds", "thread", "privacy"],
)
def test_a_fault_of_the_server_is_named_and_commits_nothing(play, main, cause):
    assert cause in play(main, rounds=1, status=1)
    assert not Path("out/model.safetensors").exists()


OLDER_CLIENT = """
import numpy as np
from flwr.client import ClientApp, NumPyClient

class Client(NumPyClient):
    def __init__(self, index): self.index = index
    def get_parameters(self, config): return [np.ones(2)]
    def get_properties(self, config): return {"index": self.index}
    def evaluate(self, parameters, config): return float(parameters[0][0]), 1, {"site": "north"}

    def fit(self, parameters, config):
        return [parameters[0] / 2 + config["step"] * self.index], 1 + self.index, {}

app = ClientApp(client_fn=lambda context: Client(context.node_config["partition-id"]).to_client())
"""
OLDER_HEAD = """
import json
from pathlib import Path
import numpy as np
from flwr.common import *
from flwr.server import *
from flwr.server.strategy import *
from flwr.server.workflow import *

class Own(FedAvgM):
    step, sites = 1.0, ()

    def configure_fit(self, server_round, parameters, client_manager):
        self.step *= 0.5
        asked = GetPropertiesIns({})
        return [
            (client, FitIns(parameters, {"step": self.step}))
            for client in client_manager.all().values()
            if client.get_properties(asked, None, 0).properties["index"] > 0
        ]

    def aggregate_evaluate(self, server_round, results, failures):
        self.sites += (results[0][1].metrics["site"],)
        return super().aggregate_evaluate(server_round, results, failures)

    def evaluate(self, server_round, parameters):
        [w] = parameters_to_ndarrays(parameters)
        Path("result.json").write_text(json.dumps([w.tolist(), self.sites]))
        return float(w[0]), {}

own = Own(server_momentum=0.5, initial_parameters=ndarrays_to_parameters([np.zeros(2)]))
"""
OLDER_SERVERS = {
    "server_fn": """
app = ServerApp(server_fn=lambda context: ServerAppComponents(
    strategy=own, config=ServerConfig(context.run_config["num-server-rounds"])
))
""",
    "workflow": """
app = ServerApp()

@app.main()
def main(grid, context):
    config = ServerConfig(context.run_config["num-server-rounds"])
    DefaultWorkflow()(grid, LegacyContext(context, config, own))
""",
}


@pytest.mark.parametrize("case", OLDER_SERVERS)
def test_a_strategy_of_the_older_style(play, case):
    for rounds in (1, 3):
        printed = play(
            None, rounds=rounds, project=(OLDER_CLIENT, OLDER_HEAD + OLDER_SERVERS[case])
        )
        assert not warnings(printed)
    found, metrics = result(), history("out")[2]["metrics"]
    assert found == flowers_result() == [model(), ["north"] * 2]
    assert metrics["test.loss"] == model()[0] == pytest.approx(metrics["server.evaluate.loss"])


WITHOUT_A_MODEL = (
    OLDER_HEAD.replace("{", "{{").replace("}", "}}")
    + """
own = FaultTolerantFedAvg(on_fit_config_fn=lambda round: dict(step=0), {})
app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=own))
"""
)


@pytest.mark.parametrize("is_on_a_device", [False, True])
def test_the_older_style_takes_its_first_model_from_a_client(play, is_on_a_device):
    client = OLDER_CLIENT
    if is_on_a_device:
        # Only the coordinator's client has no name, from which its node's id follows.
        client += "import hashlib\nnobody = int.from_bytes(hashlib.sha256().digest()[:7])\n"
        client += "app = ClientApp(lambda c: Client(1 // (c.node_id != nobody)).to_client())\n"
    play(None, project=(client, WITHOUT_A_MODEL.format("")))
    assert model() == [1 / 8] * 2


def test_the_older_style_with_too_few_clients(play):
    project = OLDER_CLIENT, WITHOUT_A_MODEL.format("min_available_clients=4")
    assert "more nodes than the run's 3" in play(None, status=1, project=project)
    project = OLDER_CLIENT, WITHOUT_A_MODEL.format("min_fit_clients=4")
    assert "has had no client train" in play(None, project=project) and model() == [1, 1]
