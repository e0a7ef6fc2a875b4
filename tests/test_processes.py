"""A client that is several processes, with the environment that `torchrun` gives."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import redpoll
from fleets import Fleet
from helpers import command, history, is_alive, wait_until, write
from redpoll._loading import app as load_app

pytestmark = pytest.mark.slow

APP = """
    import json, os, time
    from pathlib import Path
    import numpy as np
    import redpoll

    HERE = Path(__file__).parent
    app = redpoll.App()
    app.init(lambda ctx: np.zeros(1))
    app.function(lambda path: open(path, "a").write("x"), name="count")

    @app.train
    def train(model, ctx):
        rank = int(os.environ["RANK"])
        ctx.state["sum"] = ctx.state.get("sum", 0) + 1 + 100 * rank
        seen = {"pid": os.getpid(), "device": ctx.device, "sum": ctx.state["sum"], **os.environ}
        Path(f"{HERE}/{ctx.client}-{ctx.round}-{rank}.json").write_text(json.dumps(seen))
        if ctx.round == 2 and (trouble := ctx.config.get("trouble")) and not Path("once").exists():
            if rank == 0:
                # As if it waited for the other in a collective.
                time.sleep(600)
            while not Path(f"{HERE}/{ctx.client}-2-0.json").exists():
                time.sleep(0.01)
            Path("once").touch()
            if trouble == "raises":
                raise KeyError("shard")
            os._exit(3)
        if ctx.config.get("private"):
            ctx.private._native.start(1.0, 1.0, 100, 10)
        return model + 1 + 100 * rank, 1
"""


def seen(client, round, rank):
    return json.loads(Path(f"{client}-{round}-{rank}.json").read_text())


def new_run(clients=1, runner=None, **settings):
    runner = runner or redpoll.LocalRunner(1, processes=2)
    return redpoll.Run(load_app(write("app.py", APP)), clients, runner=runner, **settings)


def test_each_runs_the_hook_and_the_first_ones_result_and_state_count():
    runner = redpoll.LocalRunner(devices=["cuda:0", "cuda:1", "cuda:2", "cuda:3"], processes=2)
    run = new_run(2, runner)
    assert [r.model[0] for r in run.rounds(2)] == [1, 2]
    assert [seen(0, 2, rank)["sum"] for rank in (0, 1)] == [2, 102]
    groups = [[seen(client, 1, rank) for rank in (0, 1)] for client in (0, 1)]
    devices = sorted([process["device"] for process in group] for group in groups)
    assert devices == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    for rank, process in enumerate(groups[0]):
        assert process["LOCAL_RANK"] == str(rank) and process["MASTER_ADDR"] == "127.0.0.1"
        assert process["WORLD_SIZE"] == process["LOCAL_WORLD_SIZE"] == "2"
    ports = [{process["MASTER_PORT"] for process in group} for group in groups]
    assert len(ports[0]) == len(ports[1]) == 1 and ports[0] != ports[1]
    assert not any(is_alive(process["pid"]) for group in groups for process in group)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("raises", r"(?s)KeyError: 'shard'.*in rank 1 of 2"), ("dies", "rank 1 of 2: exit status: 3")],
)
def test_if_one_fails_all_are_replaced(trouble, cause):
    with Fleet(app=APP) as fleet:
        flags = ["--clients=a", "--rounds=3", "--retries=1", f"--config=trouble={trouble}"]
        run = fleet.run(*flags)
        worker = fleet.worker("a", "--processes=2")
        run.ends(0)
    assert re.search(cause, worker.log) and redpoll.load("out/model.safetensors")["0"] == 3
    assert not {seen("a", 1, x)["pid"] for x in (0, 1)} & {seen("a", 3, x)["pid"] for x in (0, 1)}
    assert seen("a", 3, 0)["sum"] == 3


def test_what_cannot_have_several_processes_says_so():
    with pytest.raises(redpoll.BadValue, match=r"0 workers.*several processes"):
        new_run(runner=redpoll.LocalRunner(0, processes=2))
    with pytest.raises(redpoll.BadValue, match="3 processes need one device each"):
        new_run(runner=redpoll.LocalRunner(devices=["cuda:0", "cuda:1"], processes=3))
    with pytest.raises(redpoll.RoundFailed, match=r"private steps.*one process"):
        list(new_run(config={"private": True}, retries=0).rounds(1))
    assert "from 1 to 256" in command("worker", "app.py", "--store=s", "--processes=0", status=1)


def test_a_function_runs_once_and_cuda_gives_each_its_own():
    with Fleet(app=APP) as fleet:
        fleet.start_manager().worker("a", "--processes=2", "--device=cuda")
        runner = redpoll.FleetRunner(fleet.admin)
        runner.function("count", on="a")(str(Path("calls").absolute()))
        list(new_run(["a"], runner).rounds(1))
    assert Path("calls").read_text() == "x"
    assert [seen("a", 1, rank)["device"] for rank in (0, 1)] == ["cuda:0", "cuda:1"]


DDP = """
    import os, time
    from pathlib import Path
    import psutil, redpoll, torch
    import torch.distributed as dist

    app = redpoll.App()
    app.init(lambda ctx: torch.nn.Linear(3, 1).double().state_dict())
    app.export(lambda model, folder, ctx: torch.save(model, folder / os.getenv("RANK", "none")))

    @app.train
    def train(model, ctx):
        # A group for each call, which is the harder case: its port is used again and again.
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        net = wrapped = torch.nn.Linear(3, 1).double()
        net.load_state_dict(model)
        x = torch.rand(8, 3, dtype=torch.float64)
        if ranks > 1:
            dist.init_process_group("gloo")
            wrapped, x = torch.nn.parallel.DistributedDataParallel(net), x[dist.get_rank() :: ranks]
            listening = [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
            assert listening and {x.laddr.ip for x in listening} == {"127.0.0.1"}, listening
            if ctx.round == 3 and dist.get_rank() == 1 and not Path("pid").exists():
                Path("pid~").write_text(str(os.getpid()))
                os.rename("pid~", "pid")
                time.sleep(600)
        optimiser = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        if ctx.state:
            optimiser.load_state_dict(ctx.state["optimiser"])
        for _ in range(3):
            optimiser.zero_grad()
            (wrapped(x) - x.sum(1, keepdim=True)).square().mean().backward()
            optimiser.step()
        ctx.state["optimiser"] = optimiser.state_dict()
        if ranks > 1:
            dist.destroy_process_group()
        return net.state_dict(), 8
"""


def test_distributed_data_parallel_on_a_worker_equals_one_process_and_survives_a_kill():
    with Fleet(app=DDP) as fleet:
        run = fleet.run("--clients=a", "--rounds=4")
        worker = fleet.worker("a", "--processes=2", "--save-model=final", "--send-tracebacks")
        wait_until(lambda: Path("pid").exists() or run.popen.poll() is not None)
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)
        assert "rank 1 of 2: signal: 9" in run.ends(0) + worker.log
    assert len(history("out")) == 4 and os.listdir("final") == ["0"]
    alone = redpoll.Run(load_app("app.py"), ["a"], runner=redpoll.LocalRunner(0))
    expected = [*alone.rounds(4)][-1].model
    for name, found in redpoll.load("final/0").items():
        assert (found - expected[name]).abs().max() < 1e-12


def test_a_simulation_replaces_them_too():
    run = new_run(config={"trouble": "dies"})
    assert [r.model[0] for r in run.rounds(3)] == [1, 2, 3]
    assert not {seen(0, 1, x)["pid"] for x in (0, 1)} & {seen(0, 3, x)["pid"] for x in (0, 1)}
