"""Each page's Python runs as one script, its links lead somewhere, and the references are whole.

The site that `make docs` builds is tried in Chromium, straight from its files.
"""

import importlib
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import redpoll
from browser import chromium, expect, opened
from helpers import ROOT, command, python, run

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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The site, built by the Makefile's command where no training framework can be imported."""
    out, blocked = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("blocked")
    for package in ["dask", "flwr", "jax", "lightning", "opacus", "torch", "transformers"]:
        (blocked / f"{package}.py").write_text("raise ImportError('make docs does not install it')")
    flags = re.search(r'sphinx-build" (.*) site$', (ROOT / "Makefile").read_text(), re.M)[1]
    build = [Path(sys.executable).with_name("sphinx-build"), *flags.split(), out]
    run(build, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(blocked)}, timeout=280)
    return out


@pytest.fixture
def front_page(site):
    with chromium() as browser, opened(browser, (site / "index.html").as_uri()) as page:
        yield page


def targets(page, selector):
    return page.locator(selector).evaluate_all("links => links.map(link => link.href)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "title"), [("appendonly", "The Mapper"), ("cross_evaluate", "Runs")]
)
def test_the_sites_search_finds_the_page(front_page, word, title):
    front_page.get_by_placeholder("Search").fill(word)
    front_page.keyboard.press("Enter")
    result = front_page.locator("#search-results li", has_text=title)
    result.get_by_role("link").first.click()
    expect(front_page.locator("article h1")).to_contain_text(title)
    expect(front_page.locator("article")).to_contain_text(word)


@pytest.mark.slow
def test_the_sites_navigation_has_each_page_once(site, front_page):
    groups = front_page.locator(".sidebar-tree .caption").all_text_contents()
    assert groups == ["Tutorials", "How-to guides", "Explanation", "Reference"]
    docs = ROOT / "docs"
    pages = {*docs.rglob("*.md"), *docs.rglob("*.rst")} - {docs / "index.md"}
    built = [(site / page.relative_to(docs)).with_suffix(".html").as_uri() for page in pages]
    assert sorted(targets(front_page, ".sidebar-tree a")) == sorted(built)


def public_names():
    """The full name of each public function, class, member and field."""
    parts = ["device", "graph", "metrics", "partition", "privacy", "strategies"]
    parts += [f"compat.{name}" for name in ["flower", "lightning", "scarlet", "transformers"]]
    for module in [redpoll, *(importlib.import_module(f"redpoll.{part}") for part in parts)]:
        for name in module.__all__:
            found = getattr(module, name)
            yield f"{module.__name__}.{name}"
            # A public base class has an entry of its own, and a private one does not.
            for owner in found.__mro__ if isinstance(found, type) else []:
                if owner is found or owner.__name__.startswith("_"):
                    members = [*vars(owner), *getattr(owner, "__annotations__", [])]
                    yield from (f"{module.__name__}.{name}.{m}" for m in members if m[0] != "_")


@pytest.mark.slow
def test_the_sites_api_reference_describes_each_public_name(front_page):
    described = set()
    for url in targets(front_page, ".sidebar-tree a[href^='api/']"):
        front_page.goto(url)
        entries = front_page.locator("dt.sig[id]:has(~ dd p), [id^='module-']")
        described |= set(entries.evaluate_all("all => all.map(entry => entry.id)"))
    assert set(public_names()) - {name.removeprefix("module-") for name in described} == set()


@pytest.mark.slow
def test_the_site_has_each_file_that_it_links_to_or_loads(site):
    for page in site.rglob("*.html"):
        for tag, url in re.findall(r'<(\w+) [^<>]*?\b(?:href|src)="([^"]*)"', page.read_text()):
            parts = urlsplit(url)
            if parts.scheme or parts.netloc:
                assert tag == "a" and parts.scheme in ("http", "https"), (page, url)
            elif parts.path:
                target = (page.parent / unquote(parts.path)).resolve()
                assert target.is_file() and target.is_relative_to(site), (page, url)


@pytest.mark.slow
def test_a_link_out_of_the_manual_shows_the_file(site, front_page):
    front_page.goto((site / "examples.html").as_uri())
    front_page.locator("article a[href*='examples/digits/app.py']").first.click()
    shown = front_page.locator("article pre").text_content()
    assert shown.strip() == (ROOT / "examples/digits/app.py").read_text().strip()
