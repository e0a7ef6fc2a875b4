"""How an app gets into worker processes, and how those end."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import redpoll
from helpers import REDPOLL, command, history, is_alive, python, started, wait_until, write
from jupyter_client.manager import KernelManager
from redpoll import LocalRunner, Run
from test_app_imports import POOLS, POOLS_PRINT, RUN
from test_run import app_of

SCRIPT = """
import functools, numpy as np, redpoll

class Step:
    size = 2

@functools.cache
def step():
    return Step()

app = redpoll.App()

@app.train
def train(model, ctx):
    return model + step().size, 1

print([float(r.model) for r in redpoll.Run(app, 3, model=np.array(0.0)).rounds(2)])
"""


def test_an_app_in_a_script_needs_no_main_guard():
    assert python(SCRIPT) == "[2.0, 4.0]\n"


def in_a_notebook(monkeypatch, *cells):
    """Runs the cells, and gives what they printed, and their errors."""
    monkeypatch.setenv("IPYTHONDIR", os.path.abspath("ipython"))
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.start_kernel()
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in cells:
            client.execute_interactive(cell, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    printed = "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream")
    return printed, [m["content"]["evalue"] for m in messages if m["msg_type"] == "error"]


def test_an_app_in_a_notebook(monkeypatch):
    cells = [SCRIPT.replace("size = 2", f"size = {x}") for x in (2, 5, None)]
    printed, (error,) = in_a_notebook(monkeypatch, *cells)
    assert printed == "[2.0, 4.0]\n[5.0, 10.0]\n"
    assert "return model + step().size, 1" in error


def test_a_notebooks_hook_hands_its_definitions_to_children(monkeypatch):
    assert in_a_notebook(monkeypatch, POOLS, POOLS, RUN) == (POOLS_PRINT, [])


def test_a_module_that_starts_a_run_when_imported_is_told_so():
    write("eager.py", SCRIPT)
    assert "if __name__" in python("import eager", status=1)


def test_an_app_that_cannot_be_sent_says_what_to_do():
    lock = threading.Lock()
    with pytest.raises(redpoll.BadValue, match=r"(?s)lock.*@app.setup"):
        list(Run(app_of(train=lambda model, ctx: lock), 1).rounds(1))


def test_workers_last_share_out_devices_and_end_with_the_loop():
    def train(model, ctx):
        return (
            model,
            1,
            {
                "pid": ctx.cache,
                "device": int(ctx.device[-1]),
                "threads": int(os.environ["OMP_NUM_THREADS"]),
            },
        )

    runner = LocalRunner(threads=3, devices=["cuda:0", "cuda:1"])
    workers = set()
    for r in Run(app_of(setup=lambda ctx: os.getpid(), train=train), 8, runner=runner).rounds(9):
        workers |= {
            (m["train.device"], m["train.threads"], int(m["train.pid"]))
            for m in r.client_metrics.values()
        }
        if r.number == 3:
            break
    assert [worker[:2] for worker in sorted(workers)] == [(0, 3), (1, 3)]
    assert not any(is_alive(pid) for *_, pid in workers)


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_workers_end_with_their_parent(stop, status):
    app = """
        import itertools, os, pathlib, subprocess, numpy as np, redpoll
        app = redpoll.App()
        app.init(lambda ctx: np.zeros(1))

        @app.train
        def train(model, ctx):
            for pid in (os.getpid(), subprocess.Popen(["sleep", "100"]).pid):
                pathlib.Path(f"{pid}.pid").touch()
            sum(range(10**10))  # It holds the GIL all the while.
    """
    arguments = [*REDPOLL, "run", write("app.py", app), "--clients=2", "--rounds=1", "--workers=2"]
    with started(
        arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until(lambda: len(list(Path().glob("*.pid"))) == 4)
        process.send_signal(stop)
        assert process.wait(30) == status
    wait_until(lambda: not any(is_alive(path.stem) for path in Path().glob("*.pid")), 20)


@pytest.mark.slow
def test_pytorch_gives_the_same_bits_with_any_workers():
    # It is imported inside the hook, and its loader forks.
    app = """
        import numpy as np, redpoll
        app = redpoll.App()
        app.init(lambda ctx: {"w": np.zeros(64, np.float32)})

        @app.train
        def train(model, ctx):
            import torch
            data = torch.randn(200_000, 64)
            loader = torch.utils.data.DataLoader(data[:8], 4, shuffle=True, num_workers=1)
            return {"w": torch.tensor(model["w"]) + data.sum() + next(iter(loader))[0]}, 1
    """
    for workers in "012":
        command(
            "run",
            write("app.py", app),
            "--clients=3",
            "--rounds=2",
            "--workers",
            workers,
            "-o",
            workers,
        )
    assert len({Path(out, "model.safetensors").read_bytes() for out in "012"}) == 1


@pytest.mark.slow
def test_memory_stays_flat_over_500_rounds():
    growth = python("""
        import numpy as np, os, redpoll, subprocess
        app = redpoll.App()
        app.train(lambda model, ctx: (model, 1, {"pid": os.getpid()}))
        sizes = []
        for r in redpoll.Run(app, 2, model=np.zeros(20_000), strategy="fedadam").rounds(500):
            if r.number in (50, 500):
                pids = [os.getpid(), *(int(m["train.pid"]) for m in r.client_metrics.values())]
                rss = subprocess.check_output(["ps", "-o", "rss=", "-p", ",".join(map(str, pids))])
                sizes.append(sum(map(int, rss.split())))
        print(sizes[1] - sizes[0])
    """)
    assert int(growth) < 5000  # KiB; a model leaked in each round would make 70,000.


APP = """
    import numpy as np, redpoll
    from beside import START
    app = redpoll.App()
    app.init(lambda ctx: np.array(START))
    app.train(lambda model, ctx: (model + ctx.config.get("step", 1), 1, {"loss": 0.25}))
"""


@pytest.fixture
def app_file():
    Path("my apps").mkdir()
    write("my apps/beside.py", "START = 10.0")
    return write("my apps/json.py", APP)


def test_the_command_runs_and_resumes(app_file):
    arguments = ["run", app_file, "--clients", "north,south", "--config", "step=0.5", "--rounds"]
    assert "round 2/2  2 clients" in command(*arguments, "2")
    printed = command(*arguments, "3")
    assert "going on after round 2" in printed and "train.loss 0.25" in printed
    assert redpoll.load("runs/json/model.safetensors") == {"0": 11.5}
    assert [line["clients"] for line in history("runs/json")] == [["north", "south"]] * 3


def test_the_command_shows_a_bar_on_a_terminal(app_file):
    ours, theirs = pty.openpty()
    arguments = [*REDPOLL, "run", app_file, "--clients=2", "--rounds=3"]
    shown = b""
    with started(
        arguments, stdout=subprocess.DEVNULL, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"/3 rounds" in shown


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "no such file"),
        ("x = 1", "has no app"),
        ("from flwr.clientapp import ClientApp; app = ClientApp()", "part of a Flower project"),
        ("import redpoll\na, b = redpoll.App(), redpoll.App()", "give FILE:NAME"),
        ("import redpoll\napp = redpoll.App()", "no train hook"),
        ("\nimport nonesuch", 'app.py", line 2'),
        ("def", "SyntaxError"),
    ],
)
def test_the_command_says_what_is_wrong_with_an_app(code, message):
    if code is not None:
        write("app.py", code)
    printed = command("run", "app.py", "--clients=1", "--rounds=1", status=1)
    assert message in printed and "_loading" not in printed


def test_importing_the_package_loads_no_heavy_library():
    code = "import redpoll, sys; print({'torch', 'ml_dtypes', 'cloudpickle'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
