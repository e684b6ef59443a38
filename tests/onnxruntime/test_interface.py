"""Each public name of the installed onnxruntime behaves alike, or is on the manual's list."""

import logging
import re
from fnmatch import fnmatch

import numpy as np
import onnxruntime
import pytest

import anydnn
from anydnn.onnxruntime import environment
from tests.support import ROOT
from tests.support.ort_probes import PROBES, Bench

OWNERS = "InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue"
SETTINGS = {"SessionOptions": "options", "RunOptions": "run_options"}


def public(item):
    return [name for name in dir(item) if name[0] != "_"]


def in_the_manual(heading):
    """The names and patterns in the first column of a section's table."""
    page = (ROOT / "docs/onnxruntime.md").read_text("utf-8")
    section = page.split(f"### {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`([\w*]+)`", cell)]


def matching(patterns):
    return [x for x in NAMES if any(fnmatch(x.rpartition(".")[2], each) for each in patterns)]


def find(ort, name):
    owner, _, member = name.rpartition(".")
    return getattr(getattr(ort, owner) if owner else ort, member)


# Other tests import its tools, which then become attributes of the package.
TOOLS = "backend", "datasets", "quantization", "tools", "transformers"
NAMES = [name for name in public(onnxruntime) if name not in TOOLS]
NAMES += [f"{owner}.{name}" for owner in OWNERS for name in public(getattr(onnxruntime, owner))]
ENUMS = [name for name in NAMES if hasattr(find(onnxruntime, name), "__members__")]
ATTRIBUTES = [name for name in NAMES if isinstance(find(onnxruntime, name), property)]
LISTS = {heading: in_the_manual(heading) for heading in ("Different", "Refused")}
REFUSED = [name for name in matching(LISTS["Refused"]) if name not in ENUMS]


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment.shared, "seed", None)
    yield
    logging.getLogger("anydnn").setLevel(logging.NOTSET)


def plain(item):
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, item.tolist()
    if isinstance(item, list | tuple):
        return type(item), [plain(x) for x in item]
    return item


def test_every_name_is_accounted_for():
    covered = {*PROBES, *ENUMS, *ATTRIBUTES, *REFUSED, *matching(LISTS["Different"])}
    assert set(NAMES) - covered == set()
    assert [x for names in LISTS.values() for x in names if not matching([x])] == []


@pytest.mark.parametrize("name", PROBES)
def test_a_name_behaves_alike(name):
    assert plain(PROBES[name](Bench(anydnn))) == plain(PROBES[name](Bench(onnxruntime)))


def test_enumerations_are_equal():
    for name in ENUMS:
        members = (find(ort, name).__members__.items() for ort in (anydnn, onnxruntime))
        mine, theirs = ({key: int(x) for key, x in each} for each in members)
        assert mine == theirs, name


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_setting_has_the_same_default_and_keeps_what_it_is_given(name):
    owner, _, member = name.partition(".")

    def history(ort):
        options = getattr(Bench(ort), SETTINGS[owner])
        default = getattr(options, member)
        kind = type(default)
        setattr(options, member, {bool: not default, str: "other"}.get(kind, kind(1)))
        both = default, getattr(options, member)
        return [(type(x).__name__, x if kind is str else int(x)) for x in both]

    assert history(anydnn) == history(onnxruntime)


def test_what_is_refused_says_so():
    for name in REFUSED:
        item = find(anydnn, name)
        members = [getattr(item, x) for x in public(find(onnxruntime, name)) if "." not in name]
        for each in (item, *members):
            with pytest.raises(anydnn.UnsupportedError, match=r"anydnn does not support .*: "):
                each()
