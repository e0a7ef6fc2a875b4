"""A coordinator that knows every seed must not be able to cancel a client's noise."""

import random
from pathlib import Path

import numpy as np
import pytest
import redpoll
import torch
from fleets import Fleet
from helpers import bits, command, history
from wire import Peer

pytestmark = pytest.mark.slow

NOISE = """
    import random
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(1)})
    app.function(lambda: np.random.rand(), name="draw")

    def draws():
        import torch
        return {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(1).item()}

    @app.setup
    def setup(ctx):
        return random.random() + np.random.rand()

    @app.train
    def train(model, ctx):
        import torch
        seeds = {"seed": ctx.seed, "torch_seed": torch.initial_seed() % 2**32, "setup": ctx.cache}
        return model, 1, draws() | seeds

    app.evaluate(lambda model, ctx: redpoll.Score(1, draws()))
"""
PLAIN = """
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(1)})
    app.train(lambda model, ctx: (model, 3))
"""
DRAWS = [
    f"{hook}.{name}" for hook in ("train", "evaluate") for name in ("python", "numpy", "torch")
]
FLAGS = ["--clients=a", "--rounds=2"]


def on_a_worker(fleet, *flags, out="out", app="app.py"):
    run = fleet.run(*FLAGS, out=out, app=app)
    worker = fleet.worker("a", "--once", "--threads=1", f"--dir={out}-a", *flags, app=app)
    run.ends(0, 120)
    return worker.ends(0)


def metrics(out):
    return [line["metrics"] for line in history(out)]


def test_the_flag_hides_all_three_generators_and_leaves_setup_public():
    with Fleet(app=NOISE) as fleet:
        on_a_worker(fleet, out="plain")
        assert "warning" not in on_a_worker(fleet, "--secret-seed")
    command("run", "app.py", *FLAGS, "--out=simulated")
    assert metrics("plain") == metrics("simulated")
    for secret, public in zip(metrics("out"), metrics("simulated"), strict=True):
        assert [name for name in secret if secret[name] == public[name]] == [
            "train.seed",
            "train.setup",
        ]
        # No search over 32 bits finds it: the very seed that PyTorch reports gives other numbers.
        guess = torch.Generator().manual_seed(int(secret["train.torch_seed"]))
        assert torch.rand(1, generator=guess).item() != secret["train.torch"]
        assert random.Random(int(public["train.seed"])).random() == public["train.python"]
    assert len({line[name] for line in metrics("out") for name in DRAWS}) == 12


def test_functions_do_not_go_on_from_setups_public_seed():
    drawn = set()
    with Fleet(app=NOISE) as fleet:
        fleet.start_manager()
        fleet.worker("a", "--secret-seed"), fleet.worker("b", "--secret-seed")
        run = fleet.start(
            "run", "app.py", "--manager", fleet.admin, "--clients=a,b,c", "--rounds=1"
        )
        run.says("waiting for c to join")
        for name in "ab":
            with fleet.connect().request(name) as worker:
                drawn.add(worker.get_function("draw")())
    assert len(drawn) == 2


def test_a_site_hides_the_seeds_of_the_clients_that_it_simulates():
    with Fleet(app=NOISE) as fleet:
        run = fleet.run("--clients=site", "--rounds=1")
        site = ["--join", fleet.join, "--name=site", "--clients=a", "--out=site", "--secret-seed"]
        fleet.start("run", "app.py", *site)
        run.ends(0)
    command("run", "app.py", "--clients=a", "--rounds=1", "--out=simulated")
    [secret], [public] = metrics("out"), metrics("simulated")
    assert secret["train.seed"] == public["train.seed"]
    assert all(secret[name] != public[name] for name in DRAWS)


def test_such_a_site_does_not_call_a_worker_that_would_ignore_the_flag():
    with Fleet(app=PLAIN) as fleet:
        run = fleet.run("--clients=site", "--rounds=1")
        flags = [
            "--name=site",
            "--clients=old,new",
            "--secret-seed",
            "--quorum=0.5",
            "--deadline=2",
        ]
        site = fleet.run("--join", fleet.join, *flags, out="site")
        fleet.worker("new")
        # As a worker of the first release does, it announces no capabilities.
        with Peer(fleet, fleet.join) as peer:
            assert list(peer.serve(peer.join("old"), [])) == []
        site.says("worker old is turned away: the run needs secret-seed")
        run.ends(0)
    assert history("out")[0]["samples"] == 3


def test_an_app_that_seeds_pytorch_itself_is_warned():
    seeded = NOISE.replace("seeds = {", "torch.manual_seed(ctx.seed)\n        seeds = {")
    with Fleet(app=seeded) as fleet:
        assert on_a_worker(fleet, "--secret-seed").count("seeds PyTorch itself") == 1


OPACUS = """
    import redpoll, torch
    {at_the_top}

    app = redpoll.App()
    app.init(lambda ctx: {{"weight": torch.zeros(1, 3)}})

    @app.train
    def train(model, ctx):
        import opacus
        network = torch.nn.Linear(3, 1, bias=False)
        network.load_state_dict(model)
        record = torch.utils.data.TensorDataset(torch.tensor([[0.1, 0.2, 0.3]]))
        private, optimiser, loader = opacus.PrivacyEngine().make_private(
            module=network,
            optimizer=torch.optim.SGD(network.parameters(), lr=1),
            data_loader=torch.utils.data.DataLoader(record),
            noise_multiplier=1,
            max_grad_norm=1,
        )
        for [x] in loader:
            private(x).sum().backward()
            optimiser.step()
        return network.state_dict(), 1
"""

CLIENT = """
    import numpy as np
    from flwr.client import ClientApp, NumPyClient
    from flwr.client.mod import LocalDpMod
    from redpoll.compat import flower

    class Client(NumPyClient):
        def get_parameters(self, config):
            return [np.zeros(3)]

        def fit(self, parameters, config):
            return [parameters[0] + np.random.rand(3)], 1, {{}}

    app = flower.app(ClientApp(client_fn=lambda context: Client().to_client(), mods=[{mod}]))
"""
SEEDED_CLIENT = CLIENT.replace("np.random.rand(3)", "(np.random.seed(42) or np.random.rand(3))")


@pytest.mark.parametrize(
    ("source", "library"),
    [
        (OPACUS.format(at_the_top="import opacus"), "Opacus"),
        (OPACUS.format(at_the_top=""), "Opacus"),
        (CLIENT.format(mod="LocalDpMod(1.0, 1.0, 1.0, 1e-5)"), "Flower's LocalDpMod"),
        (SEEDED_CLIENT.format(mod="LocalDpMod(1.0, 1.0, 1.0, 1e-5)"), "Flower's LocalDpMod"),
        (CLIENT.format(mod=""), None),
    ],
    ids=["opacus", "opacus imported in train", "LocalDpMod", "seeded", "no noise"],
)
def test_it_is_on_by_itself_where_a_library_adds_noise(source, library):
    with Fleet(app=source) as fleet:
        log = on_a_worker(fleet)
    # The coordinator's attack: it simulates the client, and so draws the noise of the public seed.
    assert "secret-seed" not in command("run", "app.py", *FLAGS, "--out=simulated")
    ours, guessed = (redpoll.load(Path(out, "model.safetensors")) for out in ("out", "simulated"))
    if library is None:
        assert bits(ours) == bits(guessed) and "secret-seed" not in log
    else:
        assert all(np.all(ours[name] != guessed[name]) for name in ours)
        assert log.count(f"note: --secret-seed is on, since the app uses {library}") == 1


def test_it_works_through_a_store():
    with Fleet(app=NOISE) as fleet:
        fleet.start("worker", "app.py", "--store=store", "--name=a", "--secret-seed")
        command("run", "app.py", *FLAGS, "--store=store", "--out=out")
    first = metrics("out")[0]
    assert random.Random(int(first["train.seed"])).random() != first["train.python"]
