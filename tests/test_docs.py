"""The manual's code runs, and the targets, extras and files that it names exist."""

import os
import re
import tomllib

import pytest

from tests.support import ROOT
from tests.support.manual import run_page

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.peers
@each_page
def test_its_code_runs(page, command):
    run_page(page, command)


@each_page
def test_what_it_names_exists(page):
    text = page.read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)
    assert set(re.findall(r"\w+", " ".join(re.findall(r'"\.\[(.*?)\]"', text)))) <= set(extras)
    paths = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths += [ROOT / path for path in re.findall(r"\b(?:examples|tests)/[\w/]+\.py", text)]
    assert [os.path.relpath(path, ROOT) for path in paths if not path.exists()] == []
