"""What a project's ServerApp gives to a run, and what the run says of the rest."""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import redpoll
from flower_runs import small_project, under_redpoll, warnings
from helpers import history

# It adds 1, and FedProx's mu, and reports the numbers of its configs.
CLIENT = """
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    app = ClientApp()

    @app.train()
    def train(message, context):
        [w], config = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]
        metrics = MetricRecord({"num-examples": 1, "lr": config.get("lr", 0)})
        metrics["rounds"] = context.run_config.get("num-server-rounds", 0)
        arrays = ArrayRecord([w + 1 + config.get("proximal-mu", 0)])
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 1, "one": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""

SERVER = """
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *
app = ServerApp()

@app.main()
def main(grid, context):
    rounds = context.run_config.get("num-server-rounds", 2)
    result = {}.start(
        grid, ArrayRecord([np.zeros(1)]), rounds, train_config=ConfigRecord(dict(lr=rounds))
    )
    print(result)
"""

OLDER_CLIENT = """
    from flwr.client import ClientApp, NumPyClient

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1 + config.get("proximal_mu", 0)], 1, {}

    app = ClientApp(client_fn=lambda context: Client().to_client())
"""

OLDER_HEAD = """
import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import *
from flwr.server.strategy import *
from flwr.server.workflow import *
first = dict(initial_parameters=ndarrays_to_parameters([np.zeros(1)]))
"""
OLDER_SERVER = OLDER_HEAD + "app = ServerApp(server_fn=lambda context: ServerAppComponents({}))\n"
WORKFLOW_SERVER = f"""{OLDER_HEAD}
app = ServerApp()

@app.main()
def main(grid, context):
    DefaultWorkflow({{}})(grid, LegacyContext(context, strategy=FedProx(proximal_mu=2, **first)))
"""


@pytest.fixture
def play(capfd):
    def play(server, *flags, clients=2, rounds=2, status=0):
        folder = small_project(OLDER_CLIENT if OLDER_HEAD in server else CLIENT, server)
        flags = [f"--clients={clients}", f"--rounds={rounds}", "--out=out", *flags]
        return under_redpoll(capfd, "run", folder, *flags, status=status)

    return play


def model():
    return redpoll.load("out/model.safetensors")["0"].item()


def stored(name):
    return history("out")[0]["settings"][name]


WRAPPERS = [
    f"DifferentialPrivacy{side}Side{how}"
    for side in ("Server", "Client")
    for how in ("FixedClipping({}, 0.1, 1.0, 2)", "AdaptiveClipping({}, 0.1, 20)")
]
OLDER_WRAPPERS = [
    *WRAPPERS,
    "DPFedAvgFixed({}, 2, 1.0)",
    "DPFedAvgAdaptive({}, 20, noise_multiplier=0.1)",
]
PRIVATE = WRAPPERS[0].format("FedProx(proximal_mu=0.5)")
OLDER_PRIVATE = WRAPPERS[0].format("FedProx(proximal_mu=0.5, **first)")
OWN_WRAPPER = """
class Logged(FedAvg):
    def __init__(self, *inner):
        super().__init__()
        self.inner = inner

class Renamed(DifferentialPrivacyServerSideFixedClipping):
    def start(self, *positional, **named):
        raise SystemExit("it must not run")

class PrivateInside(FedAvg):
    def start(self, *positional, **named):
        return protect(FedAvg()).start(*positional, **named)

def protect(strategy):
    return DifferentialPrivacyServerSideFixedClipping(strategy, 0.1, 1.0, 2)
"""
PROTECTED = {
    **{x.partition("(")[0]: SERVER.format(x.format("FedAvg()")) for x in WRAPPERS},
    **{
        f"older {x.partition('(')[0]}": OLDER_SERVER.format(f"strategy={x.format('FedAvg()')}")
        for x in OLDER_WRAPPERS
    },
    "nested": SERVER.format(f"Logged({PRIVATE})") + OWN_WRAPPER,
    "subclass": SERVER.format("Renamed(FedAvg(), 0.1, 1.0, 2)") + OWN_WRAPPER,
    "in its own start": SERVER.format("PrivateInside()") + OWN_WRAPPER,
    "after the grid": SERVER.format(f"grid.get_node_ids() and {PRIVATE}"),
    "after a warm-up": SERVER.format("FedAvg()") + f"    {PRIVATE}.start(grid, result.arrays)\n",
    "in a server": OLDER_SERVER.format(
        f"server=Server(client_manager=SimpleClientManager(), strategy={OLDER_PRIVATE})"
    ),
    "given to the app": OLDER_HEAD + f"app = ServerApp(strategy={OLDER_PRIVATE})",
    "SecAgg": WORKFLOW_SERVER.format("SecAggWorkflow(2)"),
    "SecAgg+": WORKFLOW_SERVER.format("SecAggPlusWorkflow(3, 2)"),
    "SecAgg+ in a function": WORKFLOW_SERVER.format(
        "lambda *both: SecAggPlusWorkflow(3, 2)(*both)"
    ),
}


@pytest.mark.parametrize("flags", [[], ["--model=first.npy"]], ids=["init", "model"])
@pytest.mark.parametrize("case", PROTECTED)
def test_a_server_that_protects_updates_is_refused(play, case, flags):
    np.save("first.npy", np.zeros(1))
    printed = play(PROTECTED[case], *flags, status=1)
    name = re.search(r"error: the ServerApp uses (\w+), which", printed)[1]
    assert f"{name}(" in PROTECTED[case] and "--without-privacy" in printed
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("server", "step"),
    [
        (SERVER.format(PRIVATE), 1.5),
        (OLDER_SERVER.format(f"strategy={OLDER_PRIVATE}"), 1.5),
        (PROTECTED["SecAgg+"], 3),
    ],
    ids=["message", "older", "workflow"],
)
def test_the_user_can_do_without_the_protection(play, server, step):
    [warning] = warnings(play(server, "--without-privacy"))
    assert "training without the ServerApp's" in warning and model() == 2 * step


def test_a_protection_that_is_switched_off_is_no_reason_to_refuse(play):
    server = SERVER.format(f"({PRIVATE} if context.run_config['private'] else FedAvg())")
    assert "--without-privacy" in play(server, "--config=private=true", status=1)
    assert not warnings(play(server, "--config=private=false")) and model() == 2


@pytest.mark.parametrize("is_older", [False, True], ids=["message", "older"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("FedAvg(", "fedavg"),
        ("FedProx(proximal_mu=0.5,", "fedprox:mu=0.5"),
        ("FedAvgM(server_learning_rate=0.5,", "fedavgm:lr=0.5,momentum=0"),
        ("FedAdam(eta=0.2, beta_1=0.5, tau=0.01,", "fedadam:lr=0.2,beta1=0.5,beta2=0.99,tau=0.01"),
        ("FedYogi(beta_2=0.5,", "fedyogi:lr=0.01,beta1=0.9,beta2=0.5,tau=0.001"),
        ("FedAdagrad(tau=1e-9,", "fedadagrad:lr=0.1,tau=0.000000001"),
        ("FedMedian(", "median"),
        ("FedTrimmedAvg(beta=0.1,", "trimmed-mean:trim=0.1"),
        ("Krum(num_malicious_nodes=1,", "krum:faulty=1,keep=1"),
        ("MultiKrum(num_nodes_to_select=3,", "krum:faulty=0,keep=3"),
        ("Bulyan(num_malicious_nodes=1,", "bulyan:faulty=1"),
    ],
)
def test_a_known_strategy_carries_over_without_a_warning(play, theirs, ours, is_older):
    server = SERVER.format(f"{theirs})")
    if is_older:
        theirs = theirs.replace("MultiKrum(num_nodes_to_select", "Krum(num_clients_to_keep")
        server = OLDER_SERVER.format(f"strategy={theirs.replace('nodes', 'clients')} **first)")
    printed = play(server, clients=7, rounds=1)
    assert stored("strategy") == ours and "warning: the ServerApp" not in printed


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("fraction_train=0.5, fraction_evaluate=0.0", (5, 0)),
        ("fraction_train=0.39, fraction_evaluate=0.1", (3, 2)),
        ("fraction_train=0.1, min_train_nodes=4", (4, 10)),
    ],
)
def test_as_many_clients_are_picked_as_under_flower(play, options, counts):
    assert not warnings(play(SERVER.format(f"FedAvg({options})"), clients=10, rounds=1))
    [line] = history("out")
    evaluated = [x for x in line["client_metrics"].values() if "evaluate.one" in x]
    assert (len(line["clients"]), len(evaluated)) == counts


def test_flags_come_before_the_server(play):
    server = SERVER.format("FedProx(proximal_mu=0.5, fraction_train=0.5, fraction_evaluate=0.5)")
    printed = play(server, "--strategy=fedavg", "--fraction=1", clients=4)
    assert (model(), stored("fraction"), stored("evaluate_fraction")) == (2, 1, 0.5)
    assert "--strategy takes the place of the ServerApp's fedprox:mu=0.5" in printed


def test_a_folder_keeps_the_strategy_and_the_fractions_of_its_run(play):
    play(SERVER.format("FedAvg()"), clients=4, rounds=1)
    server = SERVER.format("FedProx(proximal_mu=0.5, fraction_train=0.5)")
    strategy, fraction = warnings(play(server, clients=4))
    assert "keeps its --strategy fedavg" in strategy and "fedprox:mu=0.5" in strategy
    assert "keeps its --fraction 1" in fraction
    assert model() == 2 and len(history("out")[1]["clients"]) == 4


def test_a_resumed_run_has_the_servers_strategy_and_the_new_rounds(play):
    server = SERVER.format("FedProx(proximal_mu=0.5)")
    assert not warnings(play(server, rounds=1) + play(server, rounds=2))
    play(server, "--config=num-server-rounds=9", rounds=3)
    seen = [(x["metrics"]["train.lr"], x["metrics"]["train.rounds"]) for x in history("out")]
    assert seen == [(1, 1), (2, 2), (9, 9)] and model() == 3 * 1.5


def test_the_first_model_follows_the_runs_seed(play):
    play(SERVER.format("FedAvg()").replace("np.zeros(1)", "np.random.rand(1)"), "--seed=5")
    app = redpoll.App()
    app.init(lambda ctx: np.random.rand(1))
    app.train(lambda model, ctx: None)
    assert model() == redpoll.Run(app, 1, seed=5).model[0] + 1 + 1


OWN = """
class Own(FedProx):
    def summary(self): pass
    def configure_train(self, *arguments): raise SystemExit("it must not run")
    def aggregate_evaluate(self, *arguments): raise SystemExit("it must not run")
"""


@pytest.mark.parametrize(
    ("server", "lost"),
    [
        (SERVER.format("FedAvg(train_metrics_aggr_fn=max)"), "train_metrics_aggr_fn"),
        (SERVER.format("FedAvg(fraction_train=0)"), "trains no client"),
        (SERVER.format("FedAvg()").replace("rounds, train", "rounds, 60, train"), "timeout of 60"),
        (SERVER.format("FedAvg()") + "    np.save('last', result)\n", "its_server.py, line 15"),
        (SERVER.format("FedAvg()") + "@app.lifespan()\ndef life(context): yield\n", "lifespan"),
        (OLDER_SERVER.format("strategy=FedAvg(fit_metrics_aggregation_fn=max, **first)"), "fit_m"),
        (WORKFLOW_SERVER.format("lambda grid, context: None"), "own fit_workflow"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_warning_names_what_is_dropped(play, server, lost):
    [warning] = warnings(play(server))
    assert lost in warning


@pytest.mark.parametrize(
    "flag", ["--strategy=fedprox:mu=1", "--secure=colluders=0", "--privacy=noise=0.001,clip=5"]
)
def test_flags_that_need_the_built_in_round_name_what_they_replace(play, flag):
    replaced, methods, *_ = warnings(play(SERVER.format("Own(proximal_mu=1)") + OWN, flag))
    assert replaced.startswith(f"with {flag.partition('=')[0]}, ") and replaced.endswith("'s Own")
    assert "Own.aggregate_evaluate, Own.configure_train do not run" in methods
    assert model() == pytest.approx(4, abs=0.05)


def test_a_main_function_without_a_model_is_refused_under_such_a_flag(play):
    printed = play(
        SERVER.format("grid.get_node_ids() and FedAvg()"), "--secure", clients=3, status=1
    )
    assert "with --secure, " in printed and "ServerApp's main function" in printed
    assert "give --model" in printed and not Path("out/rounds.jsonl").exists()


def test_a_folder_that_has_had_the_built_in_round_keeps_it(play):
    # The first release has played this for every project, and stored the same.
    play(SERVER.format("FedAvg()"), rounds=1)
    for rounds in (2, 3):
        printed = play(SERVER.format("Own(proximal_mu=1)") + OWN, rounds=rounds)
        assert "built-in round and keeps it, so the ServerApp's Own does not run" in printed
    assert model() == 3
    assert history("out")[2]["metrics"] == {"train.lr": 3, "train.rounds": 3, "evaluate.one": 1}


def test_an_option_that_we_do_not_take_asks_for_a_strategy(play):
    server = SERVER.format("FedAvgM(server_momentum=1.0)")
    assert "Give --strategy" in play(server, status=1)
    play(server, "--strategy=median")
    assert model() == 2


@pytest.mark.parametrize(
    "parameters",
    [
        "grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None",
        "*positional, **named",
        "grid, *rest, train_config, folder='saved'",
        "grid, weights, rounds, **options",
    ],
)
def test_the_built_in_round_takes_the_arguments_of_an_own_start(play, parameters):
    own = f"""
        class Own(FedProx):
            def start(self, {parameters}):
                open("has run", "w").close()
    """
    inside_main = textwrap.indent(textwrap.dedent(own), "    ") + "    rounds ="
    server = SERVER.format("Own(proximal_mu=0.5)").replace("    rounds =", inside_main)
    printed = play(server, "--strategy=fedprox:mu=0.5")
    assert warnings(printed)[1:] == ["the ServerApp's own Own.start does not run"]
    assert model() == 2 * 1.5 and history("out")[0]["metrics"]["train.lr"] == 2
    assert not Path("has run").exists()


def test_a_config_entry_that_the_project_lacks_is_named(play):
    [warning] = warnings(play(SERVER.format("FedAvg()"), "--config=num_server_rounds=2"))
    assert "'num_server_rounds', which is not among the project's entries (num-server" in warning


@pytest.mark.parametrize(
    ("server", "flag", "other"),
    [
        (SERVER.format(PRIVATE), "--privacy=noise=0.001,clip=0.5", "--secure=colluders=0"),
        (PROTECTED["SecAgg+"], "--secure=colluders=0", "--privacy=noise=1,clip=1"),
    ],
    ids=["wrapper", "workflow"],
)
def test_our_own_protection_takes_the_place_of_its_like_alone(play, server, flag, other):
    assert "the ServerApp uses" in play(server, other, status=1)
    play(server, flag)
    assert model() == pytest.approx(6 if "secure" in flag else 1, abs=0.01)
