"""The files of an app, for Dask workers that can't see them.

`app` is the entry `file` of a worker's payload: `FILE:NAME`, or a Flower project's folder.
"""

import ast
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from redpoll import _importing


def collect(app: bytes) -> dict[str, bytes]:
    """The app's file, or the Python files of its package or its project, by their paths."""
    given = os.fsdecode(app)
    if os.path.isdir(given):
        files = [Path(given, "pyproject.toml"), *_python_files(Path(os.path.normpath(given)))]
    else:
        file = Path(given.rpartition(":")[0])
        top = _importing.top_package(file, ast.parse(file.read_bytes()))
        files = [file, *(_python_files(top) if top else ())]
    return {os.path.normpath(file): file.read_bytes() for file in files}


def _python_files(top: Path) -> Iterator[Path]:
    """The Python files in `top` and its packages. Data folders and environments are skipped."""
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = [Path(os.path.normpath(file)) for file in loaded if isinstance(file, str)]
    # A package needs no `__init__.py`, but then only its imported modules show that it is one.
    in_use = {folder for file in files if file.is_relative_to(top) for folder in file.parents}
    for folder, inner, names in os.walk(top):
        inner[:] = [
            path.name
            for path in (Path(folder, name) for name in inner)
            if path in in_use or os.path.isfile(path / "__init__.py")
            if not os.path.isfile(path / "pyvenv.cfg") and path != Path(sys.prefix)
        ]
        found = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from (file for file in found if file.is_file() and os.access(file, os.R_OK))


def install(app: bytes, files: dict[str, bytes], folder: Path) -> bytes:
    """`app` if this machine has the same `files`, or else a copy of it in `folder`."""
    if all(os.access(at, os.R_OK) and Path(at).read_bytes() == text for at, text in files.items()):
        return app

    common = Path(os.path.commonpath(map(os.path.dirname, files)))
    # A package's folder keeps its name.
    outside = common.parent if len(files) > 1 else common

    def moved(path: str) -> Path:
        return folder / "app" / os.path.relpath(path, outside)

    for path, text in files.items():
        moved(path).parent.mkdir(parents=True, exist_ok=True)
        moved(path).write_bytes(text)
    return os.fsencode(moved(os.fsdecode(app)))
