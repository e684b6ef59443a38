"""The tests' own arrangement."""

import re

from tests.support import ROOT

TESTS = ROOT / "tests"
ACROSS_PACKAGES = {"compatibility", "random_graphs"}


def test_folders_mirror_the_packages():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    strays = {str(x) for x in folders if not (ROOT / "src" / "anydnn" / x).is_dir()}
    assert strays <= ACROSS_PACKAGES
    assert [x for x in folders if not (TESTS / x / "__init__.py").exists()] == []
    assert len([path for path in TESTS.iterdir() if path.is_file()]) <= 12


def test_nothing_imports_a_test_module():
    """What two of them share belongs in `tests.support`. Scripts in strings count too."""
    statement = re.compile(r"^ *(?:from|import) (?:tests|\.)(?:[^(\n]*\([^)]*|.*)", re.MULTILINE)
    imports = [
        x for path in TESTS.rglob("*.py") for x in statement.findall(path.read_text("utf-8"))
    ]
    assert imports
    assert [x for x in imports if re.search(r"\b(test_|conftest)", x)] == []
