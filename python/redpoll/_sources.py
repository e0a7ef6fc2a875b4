"""Finds the files that make up an app: its own, and the modules that it imports from its folder."""

import ast
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from redpoll import _importing


class Files(NamedTuple):
    root: Path
    """The app's folder or, if the app is in a package, the folder that holds the package."""
    entry: str
    """`FILE:NAME` within `root`, or `.` for a Flower project."""
    names: list[str]


def of_loaded_file(path: Path, name: str) -> Files:
    """The files of the app `name` in `path`, in a process that has loaded no other user code."""
    folder, root = _folders(path, ast.parse(path.read_bytes()))
    return _files(root, path, name, _modules_in(folder))


def of_project(folder: Path) -> Files:
    """The files of a Flower project whose clients' app has just been loaded."""
    names = [path.relative_to(folder).as_posix() for path in _modules_in(folder)]
    return Files(folder, ".", ["pyproject.toml", *names])


def of_imported(app: object) -> Files | None:
    """The files of an app that a script has made or imported, if it is a variable of some file.

    The script may have imported other modules from the same folder. So a module counts only if the
    app's file names it, or a module that counts does.
    """
    # A module moves to the end of `sys.modules` once it has run, so the app's maker comes first.
    modules = sorted(list(sys.modules.items()), key=lambda item: item[0] == "__main__")
    for _, module in modules:
        variables = _variables(module)
        names = [name for name, value in list(variables.items()) if value is app]
        file = variables.get("__file__")
        if names and isinstance(file, str) and os.path.isfile(file):
            return _named_from(Path(file).absolute(), names[0])
    return None


def _named_from(path: Path, name: str) -> Files | None:
    try:
        tree = ast.parse(path.read_bytes())
        folder, root = _folders(path, tree)
        others, words = _modules_in(folder) - {path}, _names_in(tree)
        found: set[Path] = set()
        while new := {it for it in others - found if _is_named(it, words, [path, *found])}:
            found |= new
            sources = [it.read_bytes() for it in new if it.suffix == ".py"]
            words = words.union(*(_names_in(ast.parse(source)) for source in sources))
    except (OSError, SyntaxError, ValueError):
        # A file is being edited. A run that relies on the files says that they are unknown.
        return None
    return _files(root, path, name, found)


def _is_named(module: Path, words: set[str], found: list[Path]) -> bool:
    if module.name != "__init__.py":
        return module.name.partition(".")[0] in words
    return module.parent.name in words or any(it.is_relative_to(module.parent) for it in found)


def _names_in(tree: ast.Module) -> set[str]:
    """Each part of the names that a file imports, by a statement or by a call with a string."""
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            names += [str(it.value) for it in node.args if isinstance(it, ast.Constant)]
    return {part for name in names for part in name.split(".")}


def _folders(path: Path, tree: ast.Module) -> tuple[Path, Path]:
    """The folder whose modules belong to the app in `path`, and where their names start."""
    top = _importing.top_package(path, tree)
    folder = top or Path(os.path.normpath(path.parent))
    return folder, folder.parent if top else folder


def _files(root: Path, path: Path, name: str, modules: Iterable[Path]) -> Files:
    own, *others = (_text(Path(os.path.normpath(it)).relative_to(root)) for it in [path, *modules])
    return Files(root, f"{own}:{name}", sorted({own, *others}))


def _text(path: Path) -> str:
    return path.as_posix().encode(errors="replace").decode()


def _variables(module: object) -> dict[str, Any]:
    # An ordinary attribute access would make a lazy module load itself.
    is_a_module = issubclass(type(module), ModuleType)
    return ModuleType.__getattribute__(module, "__dict__") if is_a_module else {}


def _modules_in(folder: Path) -> set[Path]:
    """The imported files in `folder`, without the installed packages that may lie in there."""
    starts = tuple({os.path.join(it, "") for it in (str(folder), os.path.realpath(folder))})
    installed = {sys.prefix, sys.base_prefix, os.path.dirname(__file__)}
    inside = tuple(
        os.path.join(it, "") for it in installed if os.path.join(it, "").startswith(starts)
    )
    # An app may lie in the very folder that Python is installed in.
    inside = tuple(it + "lib" if it in starts else it for it in inside)
    found = set()
    for name, module in list(sys.modules.items()):
        file = _variables(module).get("__file__")
        if name in ("__main__", "__mp_main__") or not isinstance(file, str):
            continue
        file = os.path.abspath(file)
        start = next((it for it in starts if file.startswith(it)), None)
        if start and not file.startswith(inside) and os.path.isfile(file):
            within = Path(file.removeprefix(start))
            if not {"site-packages", "dist-packages"}.intersection(within.parts):
                found.add(folder / within)
    return found
