"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from pathlib import Path

from harness.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """Each one's file and anchor. A colon marks a web address."""
    found = re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / file if file else page).resolve(), anchor) for file, anchor in found]


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_leads_to_every_page():
    reached = {file for file, _ in links(PAGES[0])}
    assert not [page for page in PAGES[1:] if page.resolve() not in reached]
