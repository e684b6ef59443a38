"""The names, parameters and flags that a program which follows the manual relies on."""

import pytest

import anydnn
from tests.compatibility.public_names import broken, describe, flags, name_in, recorded, shown_in
from tests.support import ROOT


def test_every_recorded_name_and_parameter_is_still_there():
    names = [line for line in recorded() if line.startswith("anydnn")]
    assert {line: lost for line in names if (lost := broken(line, describe(name_in(line))))} == {}
    assert {line for line in recorded() if line.startswith("$")} - set(flags()) == set()


def test_what_the_manual_shows_is_recorded():
    missing = set(shown_in(ROOT)) - set(map(name_in, recorded()))
    assert missing == set(), "run `python -m tests.compatibility.public_names`"


def test_every_option_is_accepted_with_its_default():
    defaults = {"device": None, "precision": None, "optimize": True, "tune": False}
    defaults |= {"tuning_file": None, "profile": False, "dump_dir": None, "portable": False}
    defaults |= {"kernels": {}, "outputs": None, "debug": False, "keep_float32": ()}
    t = anydnn.Topology()
    t.output("y", t.input("x", (1,)) + 1)
    assert anydnn.Network(t, exact_shapes=False, **defaults).run({"x": [2.0]})["y"] == 3


@pytest.mark.parametrize(
    ("present", "lost"),
    [
        ("f(a, b=1, d=0, *, c=2, e=0)", []),
        ("f(a=0, b=1, c=2)", []),
        ("f(a, b=2, *, c=2)", ["b=1"]),
        ("f(a, *, b=1, c=2)", ["b in place 1"]),
        ("f(a, b=1, *, c=2, d)", ["needs d"]),
        ("f(a, b=1)", ["c", "c=2"]),
    ],
)
def test_only_a_change_that_breaks_a_caller_counts(present, lost):
    assert broken("f(a, b=1, *, c=2)", present) == lost
