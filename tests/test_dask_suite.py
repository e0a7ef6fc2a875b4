"""Dask's own tests, with Redpoll's functions in the place of Dask's."""

import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import dask
import pytest
from dask_suite.exclusions import EXCLUDED
from helpers import ROOT, run

pytestmark = pytest.mark.slow

GET, SYNC = "dask.threaded.get", "dask.local.get_sync"
CULL, FUSE = "dask._task_spec.cull", "dask._task_spec.fuse_linear_task_spec"

# Each file, and the functions of ours that it must be seen to call.
FILES = {
    "tests/test_order.py": ["dask.order.order"],
    "tests/test_optimization.py": [
        "dask.optimization.cull",
        "dask.optimization.fuse",
        "dask.core.toposort",
    ],
    "tests/test_local.py": [SYNC, GET],
    "tests/test_threaded.py": [GET],
    "tests/test_callbacks.py": [SYNC, GET],
    "tests/test_core.py": ["dask.order.order"],
    "tests/test_cache.py": [GET],
    "tests/test_task_spec.py": [FUSE],
    "tests/test_delayed.py": [GET, CULL],
    "diagnostics/tests/test_progress.py": [GET],
    "diagnostics/tests/test_profiler.py": [GET],
    "array/tests/test_optimization.py": [SYNC, FUSE],
    "array/tests/test_atop.py": [SYNC, FUSE],
    "array/tests/test_overlap.py": [SYNC, CULL, FUSE],
    "array/tests/test_rechunk.py": [SYNC, CULL, FUSE],
    "bag/tests/test_bag.py": [SYNC, GET, CULL, FUSE],
    "dataframe/dask_expr/tests/test_fusion.py": [SYNC],
    "dataframe/dask_expr/tests/test_shuffle.py": [SYNC, GET],
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Each test's outcome by its id, and the counts of calls by file."""
    folder, home = tmp_path_factory.mktemp("dask"), Path(dask.__file__).parent
    options = ["-c", os.devnull, "--rootdir", home, "-q", "-p", "no:cacheprovider"]
    options += ["-p", "redpoll_in_dask", "-m", "not slow and not network and not gpu"]
    options += ["--junitxml=report.xml", "-o", "junit_family=xunit1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests/dask_suite"), "CALLS": "calls"}
    files = [home / file for file in FILES]
    run([sys.executable, "-m", "pytest", *options, *files], 1, 800, cwd=folder, env=environment)
    outcomes = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        file = next(file for file in FILES if f"{case.get('classname')}.".startswith(_dotted(file)))
        outcomes[f"{file}::{case.get('name')}"] = {part.tag: part.text for part in case}
    return outcomes, json.loads((folder / "calls").read_text())


def _dotted(file):
    return file.removesuffix("py").replace("/", ".")


def _exclusion(test):
    return next((name for name in (test, test.partition("[")[0]) if name in EXCLUDED), None)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("file", FILES)
def test_dasks_tests_pass_and_call_ours(report, file):
    outcomes = {test: parts for test, parts in report[0].items() if test.startswith(f"{file}::")}
    failed = {test: parts for test, parts in outcomes.items() if {"failure", "error"} & set(parts)}
    assert {test: parts for test, parts in failed.items() if not _exclusion(test)} == {}
    assert set(map(_exclusion, failed)) == {name for name in EXCLUDED if name.startswith(file)}
    # The profiler's plots need Bokeh.
    assert sum("skipped" in parts for parts in outcomes.values()) < 0.6 * len(outcomes)
    assert set(FILES[file]) <= set(report[1][file])
