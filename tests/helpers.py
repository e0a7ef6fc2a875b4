import contextlib
import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).parent.parent
REDPOLL = [str(Path(sys.executable).with_name("redpoll"))]

FLOATS = [np.dtype(t) for t in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]


def f32(*values):
    return np.array(values, np.float32)


def every_dtype(seed=0):
    """A model with a matrix, a scalar and an empty tensor of each dtype."""
    rng = np.random.default_rng(seed)
    return {
        f"{dtype}.{len(shape)}": np.asarray(rng.uniform(0, 100, shape)).astype(dtype)
        for dtype in DTYPES
        for shape in [(3, 5), (), (2, 0, 3)]
    }


def bits(model):
    """All that a model of NumPy arrays is, in a form that == compares."""
    items = model.items() if isinstance(model, dict) else enumerate(model)
    return [(name, str(x.dtype), x.shape, x.tobytes()) for name, x in items]


def command(*arguments, status=0, **options):
    """Runs the command, and gives all that it printed."""
    return run([*REDPOLL, *arguments], status, **options)


def python(code, status=0, **options):
    return run([sys.executable, write("script.py", code)], status, **options)


def run(arguments, status=0, timeout=120, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(arguments, text=True, timeout=timeout, **streams, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


def rust_example(name, *flags):
    """Builds one, and gives its executable."""
    build = ["cargo", "build", "--locked", "-q", "--message-format=json", "--example", name, *flags]
    build += ["--workspace", "--exclude", "redpoll-python"]
    lines = subprocess.check_output(build, cwd=ROOT, timeout=1400).splitlines()
    return next(filter(None, (json.loads(line).get("executable") for line in reversed(lines))))


def write(path, text):
    file, text = Path(path), textwrap.dedent(text)
    # Writing empties the file for a moment, in which a process that is starting may read it.
    if not file.is_file() or file.read_bytes() != text.encode():
        file.write_text(text)
    return path


@contextlib.contextmanager
def started(arguments, **options):
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.005)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state.strip()) and not state.strip().startswith(b"Z")


def history(out):
    return [json.loads(line) for line in Path(out, "rounds.jsonl").read_text().splitlines()]


def write_history(out, lines):
    """Makes up a run, whose rounds have the fields in `lines`."""
    Path(out).mkdir(parents=True)
    with Path(out, "rounds.jsonl").open("w") as file:
        for number, fields in enumerate(lines, 1):
            line = {"format": 1, "round": number, "time": time.time(), "seconds": 1, "samples": 1}
            line |= {"metrics": {}, "clients": ["0"], "client_metrics": {}, "failures": {}}
            print(json.dumps(line | fields, separators=",:"), file=file)
    return Path(out, "rounds.jsonl")
