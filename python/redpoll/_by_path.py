"""Module names for apps whose own name is taken or is no identifier.

Such a name spells out the app's path, so any process can import it, as `pickle` does in a child.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path

# This makes the module a package, whose members only `_Finder` finds.
__path__: list[str] = []


def name_of(path: Path) -> str:
    """The module's name for the absolute `path` of a file, or of a package's folder."""
    spelled = re.sub(rb"[^A-Za-z0-9]", lambda byte: b"_%02x" % byte[0][0], os.fsencode(path))
    return f"{__name__}.{spelled.decode()}"


def _path_of(spelled: str) -> Path:
    path = re.sub(rb"_([0-9a-f]{2})", lambda code: bytes([int(code[1], 16)]), spelled.encode())
    return Path(os.fsdecode(path))


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, spelled = name.rpartition(".")
        if package != __name__ or not (found := _path_of(spelled)).exists():
            return None
        file = found / "__init__.py" if found.is_dir() else found
        if file.is_file():
            loader = importlib.machinery.SourceFileLoader(name, str(file))
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        namespace = importlib.machinery.ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [str(found)]
        return namespace


sys.meta_path.append(_Finder())
