"""The manual's relative links, and their anchors as GitHub makes them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "checkpoints" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def link_resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in find_anchors(target))


def find_broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page)))
    return [link for link in links if "://" not in link and not link_resolves(link, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_page_and_anchor(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A run's `--config`\n```\n# code\nf[0](x)\n```\n"
        "[a](#a-runs---config) [`b`](page.md#code) ![c](gone.png) `f[0](y)`\n"
    )
    assert find_broken_links(page) == ["page.md#code", "gone.png"]
