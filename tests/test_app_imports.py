"""An app's functions and classes can be imported in its workers, and in their children."""

import sys
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import REDPOLL, command, history, python, run, started, write

# Functions and instances go to a child of each kind, and come back.
POOLS = """
import dataclasses, enum, functools, multiprocessing, numpy as np, redpoll

SCALE = 1

class Sign(enum.Enum):
    PLUS = 1

@dataclasses.dataclass
class Row:
    class Unit:
        size = 1

    value: float
    unit: Unit
    sign: Sign = Sign.PLUS

@functools.cache
def offset():
    return 1

def main(row, offset):
    return Row(row.value * SCALE * row.unit.size + offset(), Row.Unit())

app = redpoll.App()
app.init(lambda ctx: np.zeros(1))

@app.train
def train(model, ctx):
    metrics = {}
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            row = pool.apply_async(main, (Row(2, Row.Unit()), offset)).get(60)
        assert type(row) is Row and row.sign is Sign.PLUS
        metrics[method] = row.value
    return model, 1, metrics
"""

# It has no `__main__` guard, and sets a global after the definitions.
RUN = """
SCALE = 10
print(*next(redpoll.Run(app, 1, runner=None).rounds(1)).metrics.values())
"""
POOLS_PRINT = "21.0 21.0 21.0\n"
POOLS_METRICS = {"train.fork": 3, "train.spawn": 3, "train.forkserver": 3}


@pytest.mark.parametrize("start", [["my-job.py"], ["-m", "my-job"], ["-c", POOLS + RUN]], ids=len)
@pytest.mark.slow
def test_a_scripts_hook_hands_its_definitions_to_children(start):
    write("my-job.py", POOLS + RUN)
    assert run([sys.executable, *start]) == POOLS_PRINT


def test_a_module_that_was_loaded_from_a_path():
    Path("elsewhere").mkdir()
    write("elsewhere/job.py", POOLS)
    printed = python("""
        import importlib.util, sys, redpoll
        spec = importlib.util.spec_from_file_location("plugins.job", "elsewhere/job.py")
        job = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(job)
        print(*next(redpoll.Run(job.app, 1).rounds(1)).metrics.values())
    """)
    assert printed == "3.0 3.0 3.0\n"


def test_a_served_function_reaches_its_grandchildren_with_a_large_global():
    printed = python("""
        import concurrent.futures, multiprocessing, numpy as np, redpoll
        app, TABLE = redpoll.App(), np.arange(300_000)

        @app.function
        def look_up(depth):
            if depth == 0:
                return int(TABLE[-1])
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                return pool.submit(look_up, depth - 1).result(60)

        print(redpoll.LocalRunner(1).map("look_up", [2]))
    """)
    assert printed == "[299999]\n"


@pytest.mark.slow
def test_pytorchs_loaders_and_spawn_in_a_script():
    printed = python(
        """
        import pathlib, torch, redpoll
        app = redpoll.App()

        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index ** 2

        def collate(rows):
            return sum(rows)

        def rank_main(rank, total):
            total += 7

        @app.train
        def train(model, ctx):
            for method in ("fork", "spawn", "forkserver"):
                options = dict(num_workers=1, multiprocessing_context=method, collate_fn=collate)
                model += sum(torch.utils.data.DataLoader(Squares(), 2, **options))
            total = torch.zeros(1).share_memory_()
            torch.multiprocessing.spawn(rank_main, (total,))
            return model + total, 1

        print(next(redpoll.Run(app, 1, model=torch.zeros(1)).rounds(1)).model.item())
    """,
        timeout=280,
    )
    assert float(printed.split()[-1]) == 3 * 14 + 7


@pytest.mark.parametrize(
    ("name", "workers"),
    [("my-job.py", 0), ("my-job.py", 1), ("job.v2", 1), ("random.py", 1), ("numpy.py", 1)],
)
@pytest.mark.slow
def test_a_file_of_any_name(name, workers):
    write("beside.py", "")
    write(name, "import beside\n" + POOLS)
    command("run", name, "--clients=1", "--rounds=1", f"--workers={workers}", "--out=out")
    assert history("out")[0]["metrics"] == POOLS_METRICS


def test_a_file_that_imports_the_installed_module_of_its_own_name():
    write("psutil.py", "import psutil\npsutil.Process\n" + POOLS)
    command("run", "psutil.py", "--clients=1", "--rounds=1", "--out=out")
    assert history("out")[0]["metrics"] == POOLS_METRICS


def test_a_fleets_and_a_stores_worker():
    write("my-job.py", POOLS)
    flags = ["--clients=1", "--rounds=1"]
    with Fleet() as fleet:
        coordinator = fleet.run(*flags, app="my-job.py")
        fleet.worker("a", app="my-job.py", waits=False)
        coordinator.ends(0)
    make_package()
    with started([*REDPOLL, "worker", "study/trial/app.py", "--store=store", "--name=b"]):
        command("run", "study/trial/app.py", *flags, "--store=store")
    assert history("out")[0]["metrics"] == POOLS_METRICS
    assert redpoll.load("runs/app/model.safetensors")["0"] == 2 + 3 + 5


def make_package(top="study", has_inits=True):
    """Its app adds 2 + 3 + 5, from a parent package, from a sibling and from a lazy import."""
    Path(top, "trial").mkdir(parents=True)
    if has_inits:
        write(f"{top}/__init__.py", ""), write(f"{top}/trial/__init__.py", "")
    write(f"{top}/settings.py", "STEP = 2")
    write(f"{top}/trial/beside.py", "MORE = 3")
    write(f"{top}/trial/logging.py", "from ..settings import STEP\nLAST = STEP + 3")
    app = """
        import multiprocessing, numpy as np, redpoll
        from beside import MORE
        from ..settings import STEP

        def step():
            from .logging import LAST
            return STEP + MORE + LAST

        app = redpoll.App()
        app.init(lambda ctx: np.zeros(1))

        @app.train
        def train(model, ctx):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return model + pool.apply_async(step).get(60), 1
    """
    return write(f"{top}/trial/app.py", app)


@pytest.mark.parametrize(
    ("top", "has_inits"), [("study", True), ("study", False), ("my.study", True), ("code", False)]
)
@pytest.mark.slow
def test_an_app_inside_a_package(top, has_inits):
    command("run", make_package(top, has_inits), "--clients=1", "--rounds=1")
    assert redpoll.load("runs/app/model.safetensors")["0"] == 2 + 3 + 5


ADDS_STEP = """
import numpy as np, redpoll
app = redpoll.App()
app.init(lambda ctx: np.zeros(1))
app.train(lambda model, ctx: (model + STEP, 1))
"""


@pytest.mark.parametrize(
    ("imports", "init"),
    [
        ("from study.settings import STEP", ""),
        ("from .settings import STEP\nprint('app has run')", "from .app import app"),
        ("try:\n from .settings import STEP\nexcept ImportError:\n from settings import STEP", ""),
        ("from settings import STEP", "raise SystemExit('the app does not need its package')"),
    ],
)
def test_ways_to_import_a_sibling(imports, init):
    Path("study").mkdir()
    write("study/__init__.py", init), write("study/settings.py", "STEP = 2")
    write("study/app.py", imports + ADDS_STEP)
    printed = command("run", "app.py", "--clients=1", "--rounds=1", "--out=../out", cwd="study")
    assert redpoll.load("out/model.safetensors")["0"] == 2
    # Once on the coordinator, and once in the worker.
    assert printed.count("app has run") == 2 * ("print" in imports)


def test_a_strategy_inside_a_package():
    make_package()
    strategy = """
        import redpoll
        from .settings import STEP

        @redpoll.strategies.register("scaled")
        def scaled(model, updates, state, round):
            return {"w": updates[0].model["w"] * STEP}
    """
    write("study/rule.py", strategy)
    redpoll.save({"w": np.ones(1)}, "a.safetensors")
    flags = ["--import=study/rule.py", "--strategy=scaled", "--out=b.safetensors"]
    command("aggregate", "a.safetensors", *flags)
    assert redpoll.load("b.safetensors")["w"] == 2
