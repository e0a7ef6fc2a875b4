"""Imports an app's file under a name by which a child process can import it too."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from redpoll import _by_path

# The folders that were put behind others on `sys.path`, so that their files hide no module.
late_folders: set[str] = set()


def run(path: Path) -> ModuleType:
    """Runs the file at the absolute `path` as `import` would."""
    source = path.read_bytes()
    # Cached bytecode would miss an edit made within the same second.
    code, tree = compile(source, str(path), "exec", dont_inherit=True), ast.parse(source, path)
    top = top_package(path, tree)
    name = _name_alone(path, tree) if top is None else _name_in_package(path, tree, top)
    package, _, member = name.rpartition(".")
    was_imported = name in sys.modules
    parent = importlib.import_module(package) if package else None
    if name in sys.modules and not was_imported:
        # The package's `__init__.py` has already imported the file.
        return sys.modules[name]
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    is_package = top is not None and loader.is_package(name)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    spec.submodule_search_locations = [str(path.parent)] if is_package else None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(code, vars(module))
    if parent is not None:
        setattr(parent, member, module)
    return module


def top_package(path: Path, tree: ast.Module) -> Path | None:
    """The folder of the outermost package around a file, if the file needs to be in one.

    Any other file stands alone, as a script does, even beside an `__init__.py`.
    """
    nodes = list(ast.walk(tree))
    levels = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    top = Path(os.path.normpath(path.parent))
    for _ in range(levels - 1):
        top = top.parent
    while top != top.parent and _is_package(top.parent) and (levels or _is_package(top)):
        top = top.parent
    if levels:
        return top
    if not _is_package(top):
        return None
    if any(isinstance(node, ast.Name) and node.id == "__package__" for node in nodes):
        return top
    # As in `from study.settings import X`, unless that name means a sibling or another package.
    if top.name not in _absolute_imports(tree) or _find(top.name, str(path.parent)):
        return None
    return top if _is_at(top) or not _exists(top.name) else None


def _name_alone(path: Path, tree: ast.Module) -> str:
    name, folder = path.stem, str(path.parent)
    if _is_taken(name, path) or name in _absolute_imports(tree):
        # Another module has this name, and keeps it here and in child processes.
        for index, entry in enumerate(sys.path):
            if not _same(entry, path.parent) and _find(name, entry):
                sys.path.insert(index + 1, folder)
                late_folders.add(folder)
                return _by_path.name_of(path)
    sys.path.insert(0, folder)
    found = _find(name, folder) if name.isidentifier() and not _is_taken(name, path) else None
    return name if found and _same(found.origin, path) else _by_path.name_of(path)


def _name_in_package(path: Path, tree: ast.Module, top: Path) -> str:
    # Siblings can be imported absolutely as well. A file that can't run without its package may
    # have siblings such as `logging.py`, which must not hide the modules of those names.
    folder = str(path.parent)
    if any(isinstance(node, ast.ImportFrom) and node.level for node in tree.body) or (
        top.name in _absolute_imports(tree) and not _exists(top.name)
    ):
        sys.path.append(folder)
        late_folders.add(folder)
    else:
        sys.path.insert(0, folder)
    if top.name.isidentifier() and not _is_taken(top.name, top) and not _is_at(top):
        sys.path.insert(0, str(top.parent))
        if not _is_at(top):
            del sys.path[0]
    name = top.name if _is_at(top) else _by_path.name_of(top)
    inner = Path(os.path.normpath(path.parent)).relative_to(top).parts
    if path.suffix != ".py" or "." in "".join([*inner, path.stem]):
        raise ImportError(
            f"{path} imports from its package, so it must be called NAME.py, with no other dot in "
            "its name or in the names of the package's inner folders"
        )
    return ".".join([name, *inner, *([] if path.stem == "__init__" else [path.stem])])


def _absolute_imports(tree: ast.Module) -> set[str]:
    """The first part of each name that the file imports."""
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _find(name: str, folder: str) -> importlib.machinery.ModuleSpec | None:
    """The module `name` in `folder`, unless it is only a folder without an `__init__.py`."""
    spec = importlib.machinery.PathFinder.find_spec(name, [folder])
    return spec if spec and spec.origin else None


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def _is_taken(name: str, path: Path) -> bool:
    """Whether `name` belongs to the standard library, or to a loaded module that is not `path`."""
    if (module := sys.modules.get(name)) is None:
        return name in sys.stdlib_module_names
    locations = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return not any(_same(location, path) for location in locations)


def _is_at(package: Path) -> bool:
    """Whether importing the folder's name gives the package in that folder."""
    if not package.name.isidentifier() or _is_taken(package.name, package):
        return False
    spec = importlib.util.find_spec(package.name)
    return any(
        _same(location, package) for location in (spec and spec.submodule_search_locations) or ()
    )


def _same(location: str | None, path: Path) -> bool:
    return location is not None and os.path.realpath(location) == os.path.realpath(path)
