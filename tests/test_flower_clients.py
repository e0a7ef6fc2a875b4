"""Flower's clients and projects, with the real `flwr`."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import redpoll
from clients import is_as_simulated
from fleets import Fleet
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from helpers import command, history, write
from redpoll.compat import flower
from studies import approve, shipped_by


def play(client_app, rounds=2, workers=0, run_config=None, needs_torch=False, **settings):
    with mock.patch.dict(sys.modules):
        # An app that is made beside PyTorch has each worker import that, which takes seconds.
        if not needs_torch:
            sys.modules.pop("torch", None)
        app = flower.app(client_app, run_config)
    return list(redpoll.Run(app, 2, runner=redpoll.LocalRunner(workers), **settings).rounds(rounds))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_numpy_client(workers):
    class Client(NumPyClient):
        def __init__(self, context):
            self.context, self.place = context, context.node_config["partition-id"]
            assert context.node_config["num-partitions"] == 2

        def get_parameters(self, config):
            return [np.zeros(2, np.float32), np.array(0)]

        def fit(self, parameters, config):
            seen = self.context.state.setdefault("seen", ConfigRecord({"rounds": []}))
            seen["rounds"] = [*seen["rounds"], config["server-round"]]
            step = np.float64(config["lr"] * self.context.run_config["scale"] * self.place)
            metrics = {"seen": sum(seen["rounds"]), "note": "no number"}
            return [parameters[0] + step, parameters[1] + 1.0], 1 + 2 * self.place, metrics

        def evaluate(self, parameters, config):
            return float(self.place), 5, {"w": float(parameters[0][0])}

    client_app = ClientApp(lambda context: Client(context).to_client())
    *_, last = play(client_app, workers=workers, run_config={"scale": 2}, config={"lr": 0.5})
    assert [(x.dtype, x.tolist()) for x in last.model] == [("f", [1.5, 1.5]), (int, 2)]
    assert last.metrics == {"train.seen": 3, "evaluate.loss": 0.5, "evaluate.w": 1.5}


def test_a_numpy_client_with_only_fit_and_a_state_dict():
    import torch

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [x + 1 for x in parameters], 1, {}

    client_app = ClientApp(lambda context: Client().to_client())
    with pytest.raises(redpoll.BadValue, match="give the run a model"):
        play(client_app)
    *_, last = play(client_app, model=torch.nn.BatchNorm1d(1).state_dict())
    assert (last.model["weight"], last.model["num_batches_tracked"], last.failures) == (3, 2, {})


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_the_message_api(workers):
    import torch  # noqa: F401, as a client's script would

    def mod(message, context, call_next):
        message.content["config"]["by-mod"] = 1.0
        return call_next(message, context)

    client_app = ClientApp(mods=[mod])

    @client_app.train()
    def train(message, context):
        config = message.content["config"]
        [own] = context.state.get("own", ArrayRecord([np.zeros(1)])).to_numpy_ndarrays()
        context.state["own"] = ArrayRecord([own + config["by-mod"]])
        state = {k: v + own[0] for k, v in message.content["arrays"].to_torch_state_dict().items()}
        metrics = {"num-examples": 4, "mu": config["proximal-mu"], "each": [1.0, 2.0]}
        content = RecordDict({"out": ArrayRecord(state), "metrics": MetricRecord(metrics)})
        return Message(content, reply_to=message)

    *_, last = play(
        client_app, 3, workers, model={"w": np.zeros(1)}, strategy="fedprox", needs_torch=True
    )
    assert (last.model["w"], last.samples, last.failures) == (3, 8, {})
    assert last.metrics == {"train.mu": 0.01, "train.each.0": 1, "train.each.1": 2}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda content: Error(0, "no data here"), "no data here"),
        (lambda content: RecordDict(), "needs one ArrayRecord"),
        (lambda content: RecordDict({**content, "m": MetricRecord()}), "no num-examples"),
    ],
)
def test_a_bad_reply(reply, cause):
    client_app = ClientApp()
    client_app.train()(lambda message, context: Message(reply(message.content), reply_to=message))
    with pytest.raises(redpoll.RoundFailed, match=cause):
        play(client_app, model=[np.zeros(1)])


def project(client, server):
    Path("my project/demo").mkdir(parents=True)
    write("my project/demo/client_app.py", client), write("my project/demo/server_app.py", server)
    settings = """
        [project]
        version = "1.0.0"
        [tool.flwr.app.components]
        serverapp = "demo.server_app:app"
        clientapp = "demo.client_app:app"
        [tool.flwr.app.config]
        learning-rate = 0.5
        data.scale = 3
    """
    return str(Path(write("my project/pyproject.toml", settings)).parent)


@pytest.mark.slow
def test_a_project_on_a_fleet():
    client = """
        from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
        from flwr.clientapp import ClientApp
        app = ClientApp()

        @app.train()
        def train(message, context):
            [w] = message.content["arrays"].to_numpy_ndarrays()
            step = message.content["config"]["lr"] * context.run_config["data.scale"]
            w = w + step * context.node_config["partition-id"]
            content = {"arrays": ArrayRecord([w]), "metrics": MetricRecord({"rows": 1})}
            return Message(RecordDict(content), reply_to=message)

        @app.evaluate()
        def evaluate(message, context):
            metrics = MetricRecord({"rows": 1, "k": message.content["config"]["k"]})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)
    """
    server = """
        import numpy as np
        from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
        from flwr.serverapp import ServerApp
        from flwr.serverapp.strategy import FedAvg
        app = ServerApp()

        def test(round, arrays):
            return MetricRecord({"mean": float(arrays.to_numpy_ndarrays()[0].mean())})

        @app.main()
        def main(grid, context):
            FedAvg(weighted_by_key="rows").start(
                grid, ArrayRecord([np.array([9.0, 11.0])]), evaluate_fn=test,
                train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
                evaluate_config=ConfigRecord({"k": 7}),
            )
            raise SystemExit("it must not get here")
    """
    folder, flags = (
        project(client, server),
        ["--clients=2", "--rounds=2", "--config=learning-rate=2"],
    )
    with Fleet() as fleet:
        # One site has a copy of the project, and the other is shipped it.
        run = fleet.run(*flags, "--ship", "--same-code", app=folder)
        fleet.worker("0", app=folder, waits=False)
        fleet.worker("1", app="--apps=1-apps", waits=False), approve("1", shipped_by(run))
        assert "code after its rounds (server_app.py, line 18) does not run" in run.ends(0)
    assert history("out")[1]["metrics"] == {"evaluate.k": 7, "test.mean": 16}
    assert is_as_simulated(*flags, app=folder)


def test_a_project_with_a_server_fn():
    client = """
        import numpy as np
        from flwr.client import ClientApp, NumPyClient

        class Client(NumPyClient):
            def get_parameters(self, config): return [np.ones(1)]
            def fit(self, parameters, config): return [parameters[0] * config["by"]], 1, {}

        app = ClientApp(client_fn=lambda context: Client().to_client())
    """
    server = """
        from flwr.server import ServerApp, ServerAppComponents
        from flwr.server.strategy import FedAvg

        app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=FedAvg(
            on_fit_config_fn=lambda round: {"by": round + 1},
            evaluate_fn=lambda round, arrays, config: (arrays[0][0], {}),
        )))
    """
    command("run", project(client, server), "--clients=1", "--rounds=3")
    assert [line["metrics"] for line in history("runs/my project")] == [
        {"test.loss": x} for x in (2, 6, 24)
    ]


def test_a_folder_that_is_no_project():
    assert "is no Flower project" in command("run", ".", "--clients=1", "--rounds=1", status=1)
