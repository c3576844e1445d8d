"""The manual's links lead somewhere, and it names all that users' programs may rely on."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*MANUAL, *ROOT.glob("*.md"), ROOT / "benchmarks/README.md", ROOT / "tools/README.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in prose(ROOT / "README.md")] == []


def test_pages_that_the_code_names_exist():
    folders = ("src", "tests", "benchmarks", "tools", "examples")
    code = "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    links = set(re.findall(r"\b(?:docs|benchmarks|tools)/[\w-]+\.md(?:#[\w-]+)?", code))
    assert links and [link for link in links if not leads_somewhere(ROOT / "README.md", link)] == []


def test_every_released_flag_is_in_the_manual():
    flag = r"--[a-z][\w-]*"
    released = set(re.findall(flag, (ROOT / "tests/compat/frozen/surface.txt").read_text()))
    documented = {name for page in MANUAL for name in re.findall(flag, page.read_text())}
    assert released and released - documented == set()
