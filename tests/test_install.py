"""Each way to install gives a working command."""

import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import ROOT, history, run, rust_example, started, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

APP = """
    import numpy as np, redpoll
    app = redpoll.App()
    app.init(lambda ctx: np.zeros(1))
    app.train(lambda model, ctx: (model + 1, 1))
"""


def build(*arguments):
    # Not optimised, and beside the tests' own build, so that the dependencies are compiled once.
    shared = {"CARGO_TARGET_DIR": str(ROOT / "target"), "MATURIN_PEP517_ARGS": "--profile dev"}
    return run(arguments, timeout=1400, env=os.environ | shared)


def repository():
    """A git repository of the project's files as they are now."""
    listed = run(
        ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    )
    for name in (name for name in listed.split("\0") if (ROOT / name).is_file()):
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name))
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run([*git, *step])
    return Path("source").absolute()


def test_pip():
    run([sys.executable, "-m", "venv", "env"])
    # pip builds its clone as it does any other folder.
    build("env/bin/pip", "install", f"git+file://{repository()}")
    shutil.rmtree("source")

    installed = {
        line.split("==")[0].replace("-", "_")
        for line in run(["env/bin/pip", "list", "--format=freeze"]).split()
    }
    assert installed - {"pip", "setuptools"} == {
        "redpoll",
        "numpy",
        "ml_dtypes",
        "cloudpickle",
        "threadpoolctl",
    }
    for shipped in ("py.typed", "include/redpoll.h"):
        assert list(Path("env").glob(f"lib/*/site-packages/redpoll/{shipped}"))
    assert "round 2/2" in run(
        ["env/bin/redpoll", "run", write("app.py", APP), "--clients=2", "--rounds=2"]
    )
    worker = ["env/bin/redpoll", "worker", "app.py", "--listen=127.0.0.1:0", "--save-model=m.pt"]
    assert "pip install torch" in run(worker, status=1)


def test_the_tutorial_with_a_wheel():
    from browser import address, chromium, opened
    from playwright.sync_api import expect

    run(["make", "-C", ROOT, "wheel"], timeout=1400)
    shutil.copy(max(ROOT.glob("dist/*-abi3-*.whl"), key=os.path.getmtime), ".")
    text = (ROOT / "docs/tutorial.md").read_text()
    # The last is for two machines.
    install, new, simulate, look, train, north, south, compare, _ = re.findall(
        r"```sh\n(.*?)```", text, re.S
    )
    Path("bin").mkdir(), Path("bin/python3").symlink_to(os.path.realpath(sys.executable))
    env = os.environ | {"PATH": f"{Path.cwd()}/bin:{os.defpath}"}
    run(["bash", "-ec", install + new + simulate], timeout=600, env=env)
    assert all(
        history(f"first/runs/{x}")[-1]["metrics"]["test.accuracy"] > 0.9
        for x in ("fedavg", "fedadam")
    )

    with Fleet() as fleet, chromium() as browser:

        def terminal(line):
            return fleet.start(
                f". venv/bin/activate; cd first; exec {line}", program=["bash", "-ec"], env=env
            )

        dashboard = terminal(look)
        assert f"<{address(dashboard)[:-1]}>" in text
        with opened(browser, address(dashboard)) as page:
            expect(page.locator('[data-title="test.accuracy"] .value')).to_have_count(2)
        dashboard.popen.send_signal(signal.SIGINT), dashboard.ends(130)

        coordinator = terminal(train)
        with opened(browser, address(coordinator)) as page:
            expect(page.locator(".run")).to_contain_text("waiting for")
            workers = [terminal(north), terminal(south)]
            expect(page.locator("#fleet-summary")).to_contain_text("2 workers")
            coordinator.says("round 5/30"), coordinator.kill().start()
            assert all(process.ends(0, 120) for process in [coordinator, *workers])
            expect(page.locator("#round-number")).to_have_value("30")
        assert "the same bits" in run(
            ["bash", "-ec", f". venv/bin/activate; cd first; {compare}"], env=env
        )


def test_cargo(fleet):
    build(
        "cargo", "install", "--locked", "--debug", "--root", ".", "--path", ROOT / "crates/redpoll"
    )
    model = ROOT / "tests/samples/v1/run/model.safetensors"
    assert "wrote" in run(["bin/redpoll", "aggregate", model, "-o", "out.npz"], env={})
    assert "has no Python" in run(
        ["bin/redpoll", "run", "app.py", "--clients=1", "--rounds=1"], status=1
    )
    worker_process = fleet.start(
        "worker", "--join", fleet.join, "--allow-code", program=["bin/redpoll"], env={}
    )
    source = ROOT / "examples/kernel/dot.c"
    run(["cc", "-shared", "-fPIC", f"-I{redpoll.get_include()}", source, "-o", "dot.so"])
    with fleet.connect().request(timeout=60) as worker:
        worker.upload("dot.so")
        assert worker.load_module("dot.so").get_function("dot")(*np.ones((2, 5), "f")) == 5
        worker.upload(b"", "m.py")
        with pytest.raises(redpoll.RemoteError, match="no Python"):
            worker.load_module("m.py")
    worker_process.popen.terminate(), worker_process.ends(143)
    assert not list(Path().glob(".redpoll/*/*scratch"))


@pytest.mark.parametrize("count", [[], [3]], ids=["supervised", "many in one process"])
def test_a_rust_worker(fleet, count):
    fleet.start(fleet.join, "rust", *count, program=[rust_example("worker")], env={})
    with fleet.connect().request("rust2" if count else "rust", timeout=60) as worker:
        assert worker.get_function("sum")(np.arange(5)) == 10
        with pytest.raises(redpoll.RemoteError):
            worker.get_function("sum")()


def test_the_rust_example():
    example = [rust_example("line")]
    printed = run(example)
    assert printed.endswith("y = 3.00x + 1.00\n")
    with ExitStack() as stack:
        workers = [stack.enter_context(started([*example, "store", name])) for name in "01234"]
        assert run([*example, "store"]).endswith(printed)
        assert [worker.wait(60) for worker in workers] == [0] * 5


def test_the_rust_example_of_a_round():
    printed = run([rust_example("scaffold")])
    assert printed.endswith("x = 4.9333, and the minimum is at 4.9333\n")
