"""The arrangement of the tests and of the source."""

import ast
import re
from collections import Counter

from tests.support import ROOT

TESTS = ROOT / "tests"
ACROSS_PACKAGES = {"compatibility", "random_graphs"}


def test_folders_mirror_the_packages():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    strays = {str(x) for x in folders if not (ROOT / "src" / "anydnn" / x).is_dir()}
    assert strays <= ACROSS_PACKAGES
    assert [x for x in folders if not (TESTS / x / "__init__.py").exists()] == []
    assert len([path for path in TESTS.iterdir() if path.is_file()]) <= 12


def test_a_class_name_has_one_meaning():
    """Only a template shares the name of the core op that it computes."""
    texts = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    names = Counter(
        x for text in texts for x in re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE)
    )
    shared = {name for name, count in names.items() if count > 1}
    assert shared == {"Forest", "Map", "Reduce", "Scan", "Scatter", "Sort"}


def test_nothing_imports_a_test_module():
    """What two of them share belongs in `tests.support`. Scripts in strings count too."""
    statement = re.compile(r"^ *(?:from|import) (?:tests|\.)(?:[^(\n]*\([^)]*|.*)", re.MULTILINE)
    imports = [
        x for path in TESTS.rglob("*.py") for x in statement.findall(path.read_text("utf-8"))
    ]
    assert imports
    assert [x for x in imports if re.search(r"\b(test_|conftest)", x)] == []


def test_no_helper_defaults_to_the_reference():
    """A test that meant to try the compiler would then pass without it."""
    trees = {path: ast.parse(path.read_text("utf-8")) for path in TESTS.rglob("*.py")}
    assert not [
        f"{path.name}:{default.lineno}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.arguments)
        for default in node.defaults + node.kw_defaults
        if getattr(default, "value", None) == "reference"
    ]
