"""Rules for the source itself: first lines, no circles of imports, and one type for each name."""

import ast
import re
import tomllib
from collections import defaultdict

import pytest
from helpers import ROOT
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

CRATES = sorted(path.name for path in (ROOT / "crates").iterdir())
VISIBILITY = r"(?:pub(?:\([\w: ]+\))? )"


def rust_files(crate):
    return sorted((ROOT / "crates" / crate / "src").rglob("*.rs"))


def code_of(file):
    """The file without its comments, and without the tests at its end."""
    return re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])


def paths_in(tree):
    """`a::{b, c::d as e}` as ("b", ["a", "b"]) and ("e", ["a", "c", "d"])."""
    prefixes, path, name = [[]], [], None
    for token in re.findall(r"as \w+|\w+|[{},]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token.startswith("as "):
            name = token[3:]
            continue
        elif token not in "},":
            path.append(token)
            continue
        elif path:
            whole = prefixes[-1] + (path[:-1] if path[-1] == "self" else path)
            yield name or whole[-1], whole
        if token == "}":
            prefixes.pop()
        path, name = [], None


def rust_imports(crate):
    """Each file, and the files that define what it uses. Re-exporting a name is no use of it."""
    top = ROOT / "crates" / crate / "src"
    files = {
        tuple(
            p for p in file.relative_to(top).with_suffix("").parts if p not in ("mod", "lib")
        ): file
        for file in rust_files(crate)
    }
    code = {module: code_of(file) for module, file in files.items()}
    use = re.compile(rf"^ *({VISIBILITY}?)use ([^;]+);", re.M)
    imported = {m: dict(p for _, t in use.findall(code[m]) for p in paths_in(t)) for m in files}

    def definer(module, path):
        for name in path:
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in files:
                module = (*module, name)
            elif (source := imported[module].get(name)) and source != path:
                if (module := definer(module, source)) is None:
                    return None
            else:
                return None if name is path[0] else module
        return module

    graph = {}
    for module, file in files.items():
        body = re.sub(VISIBILITY, "", use.sub("", code[module]))
        words = set(re.findall(r"(?<![.\w])\w+", body))
        paths = [
            path
            for is_public, tree in use.findall(code[module])
            for name, path in paths_in(tree)
            if not is_public or (name in words and (*module, name) not in files)
        ]
        paths += [path.split("::") for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)]
        found = (definer(module, path) for path in paths)
        graph[file] = {files[other] for other in found if other is not None}
    return graph


def python_imports():
    top = ROOT / "python"
    files = {
        ".".join(p for p in file.relative_to(top).with_suffix("").parts if p != "__init__"): file
        for file in top.rglob("*.py")
    }
    graph = {file: set() for file in files.values()}
    for file, imports in graph.items():
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                outer = getattr(node, "module", None)
                whole = f"{outer}.{alias.name}" if outer else alias.name
                if whole != "redpoll._native" and (found := files.get(whole, files.get(outer))):
                    imports.add(found)
    return graph


def circles(graph):
    """Each group of files that import each other, as its imports within the group."""
    files = list(graph)
    matrix = csr_array([[other in graph[file] for other in files] for file in files])
    groups = defaultdict(set)
    for file, label in zip(
        files, connected_components(matrix, connection="strong")[1], strict=True
    ):
        groups[label].add(file)

    def short(file):
        return "/".join(file.parts[-2:])

    return [
        sorted(f"{short(a)} -> {short(b)}" for a in group for b in (graph[a] & group) - {a})
        for group in groups.values()
        if len(group) > 1
    ]


@pytest.mark.parametrize("crate", [*CRATES, "python"])
def test_no_files_import_each_other_in_a_circle(crate):
    graph = python_imports() if crate == "python" else rust_imports(crate)
    assert any(imports - {file} for file, imports in graph.items())
    found = circles(graph)
    assert not found, "\n\n".join(map("\n".join, found))


def test_each_file_says_its_job_in_its_first_line():
    rust = [file for file in ROOT.glob("crates/**/*.rs") if not file.read_text().startswith("//! ")]
    python = [
        file for file in ROOT.glob("python/**/*.py") if not file.read_text().startswith('"""')
    ]
    assert not rust + python


def test_one_name_means_one_type():
    files = defaultdict(list)
    for file in (file for crate in CRATES for file in rust_files(crate)):
        pattern = rf"^{VISIBILITY}?(?:struct|enum|trait|type) (\w+)"
        for name in set(re.findall(pattern, code_of(file), re.M)) - {"Error", "Result"}:
            files[name].append(str(file.relative_to(ROOT / "crates")))
    shared = [f"{name}: {' '.join(found)}" for name, found in files.items() if len(found) > 1]
    assert not shared, "\n".join(sorted(shared))


def test_the_fleet_knows_nothing_of_rounds():
    def needs(crate):
        manifest = tomllib.loads((ROOT / "crates" / crate / "Cargo.toml").read_text())
        own = [name for name in manifest.get("dependencies", {}) if name in CRATES]
        return {crate}.union(*map(needs, own))

    assert "redpoll-runner" in needs("redpoll-fleet")
    assert "redpoll-run" not in needs("redpoll-fleet")
