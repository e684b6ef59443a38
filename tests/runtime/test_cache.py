import os

import pytest

from anydnn import InputError
from anydnn.runtime.cache import DiskCache, cache_limit

VALUE = bytes(20_000)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ANYDNN_CACHE_SIZE", "200K")
    return tmp_path


def _files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_what_was_used_longest_ago_is_dropped_from_every_section(folder):
    tuning = folder / "tuning" / ("a" * 32) / ("b" * 32 + ".json")
    spared = [tuning, folder / "kernels" / "mine" / "notes.txt"]
    for path in spared:
        path.parent.mkdir(parents=True)
        path.write_bytes(VALUE * 20)
    caches = [DiskCache(section, "scope") for section in ("programs", "kernels", "sources")]
    for number in range(40):
        for path in _files(folder):  # A minute goes by.
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        caches[number % 3].put(str(number), VALUE)
        assert caches[0].get("0") == VALUE
        assert sum(x.stat().st_size for x in _files(folder) if x not in spared) <= 200 * 1024
    left = [number for number in range(40) if caches[number % 3].get(str(number))]
    assert len(left) >= 7
    assert left == [0, *range(41 - len(left), 40)]
    assert all(path.exists() for path in spared)


def test_a_cache_from_before_the_limit_is_measured(folder, monkeypatch):
    cache = DiskCache("kernels", "scope")
    monkeypatch.setenv("ANYDNN_CACHE_SIZE", "1G")
    for number in range(30):
        cache.put(str(number), VALUE)
    (folder / "anydnn-blocks").unlink()
    monkeypatch.setenv("ANYDNN_CACHE_SIZE", "200K")
    cache.put("small", b"value")
    assert sum(path.stat().st_size for path in _files(folder)) <= 200 * 1024


def test_a_value_beyond_the_limit_displaces_nothing(folder):
    cache = DiskCache("programs", "scope")
    cache.put("small", VALUE)
    cache.put("large", VALUE * 11)
    assert (cache.get("small"), cache.get("large")) == (VALUE, None)


def test_the_limit_as_people_write_it(monkeypatch):
    sizes = {"": 2**31, "0": 0, "4096": 4096, " 500m": 500 << 20, "1.5 GiB": 3 << 29, "1GB": 2**30}
    for text, size in sizes.items():
        monkeypatch.setenv("ANYDNN_CACHE_SIZE", text)
        assert cache_limit() == size
    monkeypatch.setenv("ANYDNN_CACHE_SIZE", "-1")
    with pytest.raises(InputError, match="ANYDNN_CACHE_SIZE must be a size"):
        cache_limit()
