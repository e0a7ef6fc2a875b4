"""`@app.export` writes the final model in its native form, at the coordinator and at workers."""

from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import command, write
from redpoll._loading import app as load_app

APP = """
    import os
    import numpy as np
    import redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"net": {"w": np.zeros(1)}})
    app.train(lambda model, ctx: ({"net": {"w": model["net"]["w"] + 1}}, 1))
    app.test(lambda model, ctx: {"error": abs(model["net"]["w"][0] - 2)})

    @app.export
    def export(model, folder, ctx):
        assert not any(folder.iterdir())
        (folder / f"round-{ctx.round}").mkdir()
        text = f"{model['net']['w'][0]:g} {ctx.client} {ctx.config.get('unit')}"
        (folder / f"round-{ctx.round}/weight.txt").write_text(text)
        if os.path.exists("fails"):
            raise OSError("the licence server is away")
        if os.path.exists("dies"):
            os._exit(9)
"""


def exported(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in Path(folder).rglob("*.txt")}


def play(last, **settings):
    app = load_app(write("app.py", APP))
    return list(
        redpoll.Run(app, 2, out="out", runner=redpoll.LocalRunner(0), **settings).rounds(last)
    )


def test_each_loop_ends_with_an_export_of_its_model_and_only_one():
    play(2, config={"unit": "kg"})
    assert exported("out/export") == {"round-2/weight.txt": "2 None kg"}
    play(3)
    assert list(exported("out/export")) == ["round-3/weight.txt"]
    Path("fails").touch()
    play(3)


def test_an_export_that_somebody_has_added_to_is_kept_beside_the_next():
    play(1)
    write("out/export/card.txt", "by hand")
    play(2), play(3)
    [kept] = Path("out").glob("export.*")
    assert exported(kept) == {"card.txt": "by hand", "round-1/weight.txt": "1 None None"}
    assert list(exported("out/export")) == ["round-3/weight.txt"]


def test_the_best_model_is_exported_if_that_is_delivered():
    play(4, keep_best="test.error:min", deliver="best")
    assert exported("out/export") == {"round-2/weight.txt": "2 None None"}


@pytest.mark.parametrize("trouble", ["fails", "dies"])
def test_an_export_that_fails_leaves_the_old_one_and_is_made_by_the_next_start(trouble):
    play(1)
    Path(trouble).touch()
    flags = ["run", "app.py", "--clients=2", "--workers=0", "--out=out", "--rounds=2"]
    printed = command(*flags, status=1 if trouble == "fails" else 9)
    assert trouble == "dies" or ("licence server" in printed and "rounds are kept" in printed)
    assert list(exported("out")) == ["export/round-1/weight.txt"] or trouble == "dies"
    assert list(exported("out/export")) == ["round-1/weight.txt"]
    Path(trouble).unlink()
    assert "the model of round 2 is exported to" in command(*flags)
    assert list(exported("out")) == ["export/round-2/weight.txt"]


def test_an_export_that_writes_nothing_is_an_error():
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
    app.export(lambda model, folder, ctx: None)
    run = redpoll.Run(app, 1, model=np.ones(1), runner=redpoll.LocalRunner(0))
    with pytest.raises(Exception, match="export has written no file"):
        list(run.rounds(1))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fleet", "store"])
def test_a_worker_exports_and_loses_no_folder(way):
    with Fleet(app=APP) as fleet:
        if way == "fleet":
            fleet.start_manager()
        joins = f"--join={fleet.join}" if way == "fleet" else "--store=store"
        meets = f"--manager={fleet.admin}" if way == "fleet" else joins
        Path("data").mkdir()
        write("data/patients.txt", "precious")
        paths = {"a": "final/", "b": "data", "c": "plain.npz"}
        workers = [
            fleet.start(
                "worker", "app.py", joins, f"--name={x}", f"--save-model={y}", "--set=unit=g"
            )
            for x, y in paths.items()
        ]

        def run(out, last):
            fleet.start(
                "run", "app.py", meets, "--clients=a,b,c", "-o", out, "--rounds", last
            ).ends(0)

        run("one", 1)
        run("one", 2)
        assert exported("final") == {"round-2/weight.txt": "2 a g"} and not [
            *Path().glob("final.*")
        ]
        assert exported("data") == {"patients.txt": "precious"}
        assert exported(workers[1].says(r"(?s).*is in (data\.\w+), since data holds other")[1])
        assert redpoll.load("plain.npz")["net"]["w"] == 2
        run("two", 3)
        [kept] = Path().glob("final.*")
        assert [*exported("final"), *exported(kept)] == [f"round-{n}/weight.txt" for n in (3, 2)]
        Path("fails").touch()
        fleet.start("run", "app.py", meets, "--clients=a", "-o", "three", "--rounds=1").ends(1)
        failed = r"(?s).*the app's export has failed, and the weights are in (\S+): "
        assert redpoll.load(workers[0].says(failed)[1])["net"]["w"] == 1
        once = fleet.start("worker", "app.py", joins, "--name=d", "--save-model=d", "--once")
        fleet.start("run", "app.py", meets, "--clients=d", "-o", "four", "--rounds=1").ends(1)
        assert "licence server" in once.ends(1)
        assert list(exported("final")) == ["round-3/weight.txt"] and not [
            *Path().glob(".redpoll-*")
        ]


@pytest.mark.slow
def test_a_worker_follows_a_link_and_keeps_what_was_added_beside_its_folder():
    def run(out, last, path="final", status=0):
        flags = ["app.py", "--store=store"]
        worker = fleet.start("worker", *flags, "--name=a", "--once", f"--save-model={path}")
        fleet.start("run", *flags, "--clients=a", "-o", out, "--rounds", last).ends(0)
        return worker.ends(status)

    with Fleet(app=APP.replace('{"w": ', '{"v": np.ones(1), "w": ')) as fleet:
        Path("disk").mkdir(), Path("final").symlink_to("disk")
        run("one", 1)
        assert Path("final").is_symlink() and list(exported("disk")) == ["round-1/weight.txt"]
        write("disk/card.txt", "by hand")
        run("two", 2)
        [beside] = Path().glob("disk.*")
        write(beside / "card.txt", "by hand too")
        run("three", 2)
        assert exported(beside)["card.txt"] == "by hand too"
        assert list(exported(f"{beside}-2")) == ["round-2/weight.txt"]
        assert "holds one array" in run("four", 4, "final.npy", status=1)
        [plain] = Path().glob("final.*.safetensors")
        assert redpoll.load(plain)["net"]["w"] == 4


def test_a_folder_needs_an_app_that_exports():
    write("app.py", APP.replace("@app.export", ""))
    printed = command("worker", "app.py", "--store=store", "--save-model=final", status=1)
    assert "A folder needs an app with an export hook" in printed
