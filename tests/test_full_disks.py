"""A disk that is full or read-only never changes who counts."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
import redpoll
from clients import APP, began, held, is_as_simulated
from disks import SmallDisk
from fleets import Fleet
from helpers import command, history, run, write
from test_run import add_index, app_of

COUNTED = "--config=in_train=open(f'{ctx.client}-{ctx.round}.calls', 'a').write('.')"


@pytest.fixture
def disk(in_an_empty_folder):
    with SmallDisk("disk") as disk:
        yield disk


@pytest.fixture
def fleet(disk):
    with Fleet(app=APP) as fleet:
        yield fleet


def on_the_store(fleet, disk, verb, *flags):
    return fleet.start(verb, "app.py", "--store=disk/store", *flags, program=disk.redpoll)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_simulation_stops_and_goes_on_to_the_same_bits(fleet, disk, workers):
    # Only the last two clients' state is too large for the room that is left.
    large = "--config=in_train=ctx.state['x'] = np.zeros(ctx.round * (ctx.index > 1) * 10**5)"
    flags = ["--clients=4", "--quorum=0.5", f"--workers={workers}", large]
    play = [*disk.redpoll, "run", "app.py", "--out=disk/out", *flags]
    run([*play, "--rounds=1"])
    disk.fill(leaving=200_000)
    assert "No space left" in run([*play, "--rounds=3"], status=1)
    assert len(history(disk.seen / "out")) == 1
    disk.make_room()
    run([*play, "--rounds=3"])
    command("run", "app.py", "--out=calm", "--rounds=3", *flags)
    ours, calm = (Path(out, "model.safetensors") for out in (disk.seen / "out", "calm"))
    assert ours.read_bytes() == calm.read_bytes()


@pytest.mark.parametrize("hook", ["train", "evaluate", "test"])
@pytest.mark.slow
def test_a_hook_that_finds_the_disk_full_stops_a_simulation(hook):
    def write_a_log(model, ctx):
        if ctx.index in (1, None):
            Path("/dev/full").write_text("x")
        return add_index(model, ctx) if hook == "train" else None

    playing = redpoll.Run(app_of(**{hook: write_a_log}), 3, quorum=0.5)
    with pytest.raises(OSError, match="No space left") as caught:
        list(playing.rounds(1))
    assert (caught.value.errno, playing.round) == (errno.ENOSPC, 0)


@pytest.mark.parametrize(
    "save",
    [
        "np.save('disk/x', np.zeros(10**7))",
        "np.zeros(10**6).tofile('disk/x')",
        "import torch; torch.save(torch.zeros(10**7), 'disk/x')",
        "import torch; torch.save(torch.zeros(1), '/dev/full')",
        "from safetensors.numpy import save_file; save_file({'w': np.zeros(10**7)}, 'disk/x')",
        "try: Path('disk/x').write_bytes(bytes(10**7))\nexcept OSError: raise KeyError('log')",
    ],
)
@pytest.mark.slow
def test_so_does_a_library_that_has_its_own_words_for_it(fleet, disk, save):
    disk.fill(leaving=100_000)
    Path("save.py").write_text(save)
    saves = "--config=in_train=ctx.index == 1 and exec(open('save.py').read())"
    flags = ["--clients=2", "--workers=0", "--quorum=0.5", "--rounds=1", "--out=out", saves]
    assert "disk" in run([*disk.redpoll, "run", "app.py", *flags], status=1)
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("leaving", [0, 100_000], ids=["no room", "room for claims"])
@pytest.mark.slow
def test_a_full_store_is_waited_for_past_the_deadline(fleet, disk, leaving):
    flags = ["--clients=a", "--rounds=2", "--deadline=4", "--config=size=300000", COUNTED]
    hold = held("a-1")
    on_the_store(fleet, disk, "worker", "--name=a").says("has joined")
    playing = on_the_store(fleet, disk, "run", "--out=out", *flags)
    began("a-1"), disk.fill(leaving), hold.unlink()
    playing.says("the store .* is full")
    with pytest.raises(subprocess.TimeoutExpired):
        playing.popen.wait(5)
    disk.make_room()
    assert "waiting for a to join" not in playing.ends(0)
    assert Path("a-1.calls").read_text() == "."
    assert is_as_simulated(*flags)


def test_a_store_worker_whose_folder_is_full_fails_the_call_and_serves_on(fleet, disk):
    own = ["--name=a", "--dir=disk/a", "--store=store"]
    worker = fleet.start("worker", "app.py", *own, program=disk.redpoll)
    worker.says("has joined")
    flags = ["run", "app.py", "--store=store", "--clients=a", "--rounds=1", "--config=size=300000"]
    disk.fill()
    printed = command(*flags, status=1)
    assert "the worker can't use a file: no storage space" in printed and "disk/a" not in printed
    disk.make_room()
    command(*flags)
    assert "No space left" in worker.log


def test_a_finished_run_on_a_read_only_disk_can_be_read_and_backed_up(fleet, disk):
    play = [*disk.redpoll, "run", "app.py", "--out=disk/out", "--clients=2", "--strategy=fedadam"]
    run([*play, "--rounds=2"])
    disk.make_read_only()
    code = """
        import redpoll
        from app import app
        run = redpoll.Run(app, 2, strategy="fedadam", out="disk/out")
        print(list(run.rounds(2)), [row["round"] for row in run.history], run.model["w"].all())
    """
    assert run([*disk.prefix, sys.executable, write("read.py", code)]) == "[] [1, 2] True\n"
    assert "nothing to train" in run([*play, "--rounds=2"])
    assert "Read-only file system" in run([*play, "--rounds=3"], status=1)
    run([*disk.redpoll, "backup", "disk/out", "copy"])
    assert len(history("copy")) == 2
