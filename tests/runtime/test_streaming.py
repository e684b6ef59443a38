import platform
import sys

import numpy as np
import pytest

from anydnn.runtime import streaming


@pytest.mark.parametrize("has_loop", [True, False])
@pytest.mark.parametrize("nbytes", [0, 1, 63, 64, 65, 127, 128, 1000, 2**20 + 7])
def test_it_copies_just_its_bytes_wherever_they_start(nbytes, has_loop, monkeypatch):
    if not has_loop:
        monkeypatch.setattr(streaming, "_loop", lambda: None)
    source = np.random.default_rng(0).integers(1, 256, nbytes + 64, np.uint8)
    for start in range(64):
        got, wanted = np.zeros((2, nbytes + 192), np.uint8)
        place, given = slice(64 + start, 64 + start + nbytes), source[start // 3 :][:nbytes]
        wanted[place] = given
        streaming.stream(got[place], given)
        assert np.array_equal(got, wanted), start


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux")
def test_whole_lines_take_the_loop(monkeypatch):
    monkeypatch.setattr(np, "copyto", None)
    streaming.stream(got := np.zeros(4096, np.uint8), np.ones(4096, np.uint8))
    assert got.all()
