"""Hooks that fork, leave processes behind, use up their memory, or run on the coordinator."""

import os
import subprocess
from pathlib import Path

import pytest
import redpoll
from clients import APP, began, held
from fleets import Fleet
from helpers import command, f32, history, is_alive, python, wait_until, write
from redpoll import LocalRunner, Run
from test_run import INLINE, app_of


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_original_of_a_fork_counts(workers):
    printed = python(f"""
        import os, time
        import numpy as np, redpoll

        app = redpoll.App()

        def fork():
            copy = os.fork()
            time.sleep(0.1 if copy == 0 else 0)
            return copy == 0

        @app.train
        def train(model, ctx):
            time.sleep(0.3)
            ctx.state["sum"] = ctx.state.get("sum", 0) + (100 if fork() else 1)
            return model, 1, dict(ctx.state)

        app.test(lambda model, ctx: {{"is_copy": fork()}})
        runner = redpoll.LocalRunner({workers})
        for r in redpoll.Run(app, 2, model=np.zeros(1), runner=runner).rounds(3):
            print(*r.metrics.values())
    """)
    assert printed == "0.0 1.0\n0.0 2.0\n0.0 3.0\n"


DETACH = """
import subprocess
started = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={env})
open("detached", "a").write(f"{{started.pid}} ")
"""


def all_end():
    detached = Path("detached").read_text().split()
    try:
        wait_until(lambda: not any(map(is_alive, detached)), 20)
    except AssertionError:
        subprocess.run(["kill", "-9", *detached])
        raise


@pytest.mark.parametrize(("env", "crashes"), [(None, True), (None, False), ({}, False)])
def test_a_detached_process_ends_with_its_hooks_process(env, crashes):
    def train(model, ctx):
        exec(DETACH.format(env=env))
        return os._exit(1) if crashes and ctx.index else (model, 1)

    list(Run(app_of(train=train), 2, quorum=0.5).rounds(1))
    all_end()


def test_a_detached_process_ends_when_the_coordinator_is_killed():
    with Fleet(app=APP) as fleet:
        held("0-2")
        detach = f"--config=in_train=ctx.round == 1 and exec({DETACH.format(env=None)!r})"
        run = fleet.start("run", "app.py", "--clients=1", "--rounds=2", detach)
        began("0-2"), run.kill()
        all_end()


LEAK = """
    import resource
    import numpy as np, psutil, redpoll

    app, leaked = redpoll.App(), []
    app.init(lambda ctx: np.zeros(1))

    @app.function
    def leak():
        if not leaked:
            most = psutil.Process().memory_info().vms + (500 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        leaked.append(np.empty(200 << 20, "u1"))
        return len(leaked)

    app.train(lambda model, ctx: (model + 1, 1, {"calls": leak()}))
"""


@pytest.mark.parametrize("where", ["simulation", "fleet"])
def test_a_process_that_has_run_out_of_memory_is_replaced(where):
    with Fleet(app=LEAK) as fleet:
        flags = ["--clients=a", "--rounds=5"]
        if where == "fleet":
            run, _ = fleet.run(*flags), fleet.worker("a")
            run.ends(0)
        else:
            command("run", "app.py", "--out=out", *flags)
    assert [line["metrics"]["train.calls"] for line in history("out")] == [1, 2, 1, 2, 1]


def test_a_function_that_runs_out_of_memory_gets_a_new_process_for_its_next_call():
    with Fleet(app=LEAK) as fleet:
        fleet.start_manager().worker("a")
        with fleet.connect().request("a") as worker:
            leak = worker.get_function("leak")
            assert [leak(), leak()] == [1, 2]
            with pytest.raises(redpoll.RemoteError) as caught:
                leak()
            assert (caught.value.type, leak()) == ("MemoryError", 1)


def test_a_setup_that_fails_on_the_coordinator_says_where_it_ran():
    with pytest.raises(KeyError) as caught:
        Run(app_of(setup=lambda ctx: ctx.config["data"]), 1)
    assert "ran on the coordinator" in caught.value.__notes__[0]
    write("app.py", APP)
    flags = ["--clients=1", "--rounds=1", "--config=in_setup=ctx.config['data']"]
    assert "ctx.is_coordinator" in command("run", "app.py", *flags, status=1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("model", [None, {"w": f32(0)}], ids=["init", "model"])
def test_setup_can_tell_where_it_runs(workers, model):
    def seen(ctx):
        return {"cache": ctx.cache, "is_coordinator": ctx.is_coordinator}

    app = app_of(
        setup=lambda ctx: 10 if ctx.is_coordinator else 20,
        train=lambda model, ctx: (model, 1, seen(ctx)),
        test=lambda model, ctx: seen(ctx),
    )
    [r] = Run(app, 1, model=model, runner=LocalRunner(workers)).rounds(1)
    assert list(r.metrics.values()) == [10, 1, 20, 0]


def test_a_setup_that_does_not_ask_runs_once_in_one_process():
    setups = []
    list(Run(app_of(setup=setups.append, test=lambda model, ctx: {}), 2, runner=INLINE).rounds(2))
    assert len(setups) == 1
