"""Each page's Python runs as one script, its links lead somewhere, and the references are whole."""

import importlib
import re

import pytest
import redpoll
from helpers import ROOT, command, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page):
    assert "Warning" not in python("\n".join(snippets(page)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def commands(*words):
    """Each command's words, and its flags."""
    text = command(*words, "--help")
    listed = re.findall(r"^  (\w+) ", text.partition("Commands:")[2].partition("\n\n")[0], re.M)
    for name in set(listed) - {"help"}:
        yield from commands(*words, name)
    if not listed:
        yield words, set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.M))


@pytest.mark.slow
def test_the_reference_has_each_commands_flags():
    """A command's flags are the rows of its section, and of the shared groups that it links to."""
    page = (ROOT / "docs/cli.md").read_text()

    def section(heading):
        found = re.search(rf"^(#+) {re.escape(heading)}\n", page, re.M)
        assert found, heading
        return re.split(rf"^#{{1,{len(found[1])}}} ", page[found.end() :], flags=re.M)[0]

    def explained(text):
        return re.findall(r"^\| `(--[\w-]+).* \| \S[^|\n]* \|$", text, re.M)

    groups = {
        "(#" + re.sub(r"[^\w ]", "", heading).lower().replace(" ", "-") + ")": section(heading)
        for heading in re.findall(r"^### (.*)", section("Shared flags"), re.M)
    }
    everywhere = explained(section("Arguments and values"))
    for words, flags in commands():
        name = " ".join(words)
        text = section(f"`redpoll {name}`")
        text += "".join(group for link, group in groups.items() if link in text)
        assert sorted(explained(text) + everywhere) == sorted(flags), name


def test_the_reference_has_each_public_name():
    documented = set(
        re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/api.md").read_text())))
    )
    names = set()
    for part in [
        "",
        ".graph",
        ".metrics",
        ".partition",
        ".privacy",
        ".strategies",
        ".compat.flower",
    ]:
        module = importlib.import_module(f"redpoll{part}")
        for name in module.__all__:
            found = getattr(module, name)
            has_members = module is redpoll and isinstance(found, type)
            members = [*vars(found), *getattr(found, "__annotations__", [])] if has_members else []
            names |= {name, *(member for member in members if not member.startswith("_"))}
    assert names - documented == set()
