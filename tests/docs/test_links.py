"""Whatever the manual points to exists: files, headings and code. The README leads to every page."""

import importlib.util
import re

import pytest

from tests.support.prerequisites import ROOT

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors_in(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def local_links_in(page):
    links = re.findall(r"\]\(([^)]*)\)", prose_of(page))
    return [link for link in links if not link.startswith("https://")]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


def broken_links_in(page):
    return [link for link in local_links_in(page) if not resolves(link, page)]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links_in(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Spark's `where`\n\n```sh\n# Comment\n```\n\n"
        "[a](#sparks-where) [b](page.md#sparks-where) [c](#comment) [d](page.md#other) [e](gone.md)\n"
    )
    assert broken_links_in(page) == ["#comment", "page.md#other", "gone.md"]


def test_the_readme_lists_every_page():
    _, _, table = README.read_text().partition("## Manual")
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in table] == []


def test_the_pages_that_the_source_names_exist():
    sources = [ROOT / "Makefile", *ROOT.glob("systemd/*"), *ROOT.glob("rtd/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for source in sources for name in re.findall(r"docs/\w+\.md", source.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_the_code_that_a_design_page_names_exists(name):
    prose = prose_of(ROOT / "docs" / name)
    modules = set(re.findall(r"`(rtd(?:\.\w+)+)`", prose)) - {"rtd.open"}
    assert [module for module in modules if importlib.util.find_spec(module) is None] == []

    source = "".join(path.read_text() for path in ROOT.glob("rtd/**/*.py"))
    defined = set(re.findall(r"(?:class|def) (\w+)", source))
    named = re.findall(r"`([A-Z][a-z]\w*(?:\.\w+)?)`", prose)
    assert named
    assert [dotted for dotted in named if not defined.issuperset(dotted.split("."))] == []
