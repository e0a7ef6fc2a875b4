"""Sphinx's settings for `make docs`.

The pages are plain GitHub Markdown. The hooks here add what a site needs beyond that: the
navigation, and a page for each file outside docs/ that the manual links to.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import redpoll
from pygments.lexers import find_lexer_class_for_filename
from sphinx.application import Sphinx

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# The text and the path of a link that leaves docs/. Sphinx copies images by itself.
OUTSIDE_LINK = re.compile(r"(?<!!)(\[[^\]]*\])\(\.\./([^)#]+?)/?(?:#[^)]*)?\)")
SIGNATURE_EDITS = {
    # Defaults that have no literal.
    r"<factory>|<object object>|_Unset\.CONFIG": "...",
    # The private fields at the end of a dataclass.
    r", _\w+: .*\)$": ")",
    # NumPy's type aliases, which autodoc spells out.
    r"(?<=labels: )[^,]*_SupportsArray[^,]*": "ArrayLike",
    r"[~\w.]*ndarray\[tuple\[[^\]]*\], [~\w.]*dtype\[([^\]]*)\]\]": r"NDArray[\1]",
}

project = "Redpoll"
release = redpoll.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 6
myst_url_schemes = {"http": None, "https": None, "source": "source/{{path}}.html"}
# It would turn the two hyphens of a flag into a dash.
smartquotes = False

default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_mock_imports = ["flwr", "lightning", "torch", "transformers"]
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Redpoll {release}"
html_copy_source = False
html_show_copyright = False


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Each list of links in index.md becomes a group of the navigation, named by its heading."""
    if page == "api":
        references = re.findall(r"\]\((api/[\w-]+)\.rst\)", source[0])
        source[0] += toctree(list(dict.fromkeys(references)))
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            if pages := re.findall(r"^- \[[^\]]+\]\(([\w-]+)\.md\)", section, re.M):
                source[0] += toctree([":caption: " + section.partition("\n")[0], *pages])


def toctree(lines: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", *lines, "```", ""])


def link_to_source_pages(app: Sphinx, page: str, source: list[str]) -> None:
    source[0] = OUTSIDE_LINK.sub(r"\1(source:\2)", source[0])


def source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    """A page for each file or folder outside docs/ that the manual links to."""
    texts = [page.read_text(encoding="utf-8") for page in DOCS.glob("*.md")]
    pending = {ROOT / path for text in texts for _, path in OUTSIDE_LINK.findall(text)}
    while pending:
        path = pending.pop()
        if path.is_dir():
            entries = sorted(set(path.glob("[!.]*")) - {path / "__pycache__"})
            pending.update(entries)
            links = (f'<li><a href="{path.name}/{e.name}.html">{e.name}</a></li>' for e in entries)
            body = f"<ul>{''.join(links)}</ul>"
        else:
            body = highlighted(app, path)
        name = path.relative_to(ROOT).as_posix()
        title = html.escape(name)
        yield f"source/{name}", {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def highlighted(app: Sphinx, file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        return "<p>This file is not text. You find it under this path in a checkout.</p>"
    lexer = find_lexer_class_for_filename(file.name)
    language = lexer.aliases[0] if lexer else "text"
    return app.builder.highlighter.highlight_block(text, language, force=True)


def link_names(app: Sphinx, kind: str, name: str, obj: Any, flags: Any, lines: list[str]) -> None:
    """In a docstring, `Class`, `Class.member` and `redpoll.name` link to their entries."""
    linkable = r"(?<![:`\w])`(?:[A-Z]\w*|redpoll(?=\.))(?:\.\w+)*`"
    lines[:] = [re.sub(linkable, r":py:obj:\g<0>", line) for line in lines]


def keep_colons(app: Sphinx, kind: str, name: str, obj: Any, flags: Any, lines: list[str]) -> None:
    """Napoleon takes the words before a colon in an attribute's first line for its type."""
    if lines and kind in ("attribute", "data", "property"):
        lines[:0] = ["..", ""]


def tidy_signature(
    app: Sphinx, kind: str, name: str, obj: Any, flags: Any, signature: str, returns: str
) -> tuple[str, str] | None:
    if not signature:
        return None
    for pattern, replacement in SIGNATURE_EDITS.items():
        signature = re.sub(pattern, replacement, signature)
        returns = returns and re.sub(pattern, replacement, returns)
    return signature, returns


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("source-read", link_to_source_pages)
    app.connect("html-collect-pages", source_pages)
    app.connect("autodoc-process-docstring", link_names)
    app.connect("autodoc-process-docstring", keep_colons, priority=0)
    app.connect("autodoc-process-signature", tidy_signature)
    # A search result's excerpt is fetched from its page, which browsers forbid under file://.
    excerpts = 'DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = location.protocol !== "file:";'
    app.add_js_file(None, body=excerpts)
