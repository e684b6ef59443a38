"""Building kernels, and the caches that spare it."""

import re
import signal
import sys
import time
from pathlib import Path
from threading import get_native_id

import numpy as np
import pytest

from anydnn.errors import DeviceError, OutOfMemoryError
from anydnn.kernels.nvidia import HOPPER_MARK
from anydnn.program import Source, translation_unit
from anydnn.runtime import batches, build, mappings, to_device
from anydnn.runtime.binary import Module, retarget_to_sm90a
from anydnn.runtime.waiting import in_short_turns
from anydnn.runtime.workers import Worker, Workers


def storing(value):
    return Source(
        "store",
        f"""
#warning this must not reach the user
#define VALUE {value}
INLINE int value(void) {{ return VALUE; }}
KERNEL(1) ENTRY(__global int *out) {{ *out = value(); }}
""",
    )


def stored_by(device, source):
    out, launch = to_device(np.int32(-1), device), device.kernel(source)
    launch.set_memory(0, out.memory)
    launch.set_work(1, 1)
    device.replay([launch])
    return int(out.numpy())


def forget(device):
    device._session.builder._built.clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_kernels_built_together_are_cached_one_by_one(each_device, capfd, recwarn):
    a, b, c = map(storing, (1, 2, 3))
    renamed = Source("renamed", a.text)
    assert each_device.build([a, b, a, renamed]) == 2
    assert each_device.build([b]) == 0
    forget(each_device)
    assert each_device.build([b, c, a]) == 1
    assert [stored_by(each_device, source) for source in (a, b, c, renamed)] == [1, 2, 3, 1]
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def test_a_builder_loads_ahead_what_the_occasion_last_called_for(each_device, monkeypatch):
    def started(occasion):
        builder = build.Builder(each_device._listing, each_device.queue.context)
        builder.anticipate(occasion)
        return builder

    first, second, loads = [storing(30), storing(31)], [storing(32)], []
    earlier = started("a file")
    assert [earlier.build(first), earlier.build(second)] == [2, 1]
    load = build.Builder._load
    monkeypatch.setattr(build.Builder, "_load", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr(build, "Background", lambda function, *given: function(*given))
    assert not started("another file")._early
    later = started("a file")
    assert len(loads) == 2
    monkeypatch.setattr(each_device._session, "builder", later)
    assert later.build([*first, *second]) == 0
    assert [stored_by(each_device, x) for x in (*first, *second)] == [30, 31, 32]
    assert len(loads) == 2


def test_short_turns_end_with_their_work_unless_someone_has_chosen_others():
    usual = sys.getswitchinterval()
    assert in_short_turns(sys.getswitchinterval) < usual == sys.getswitchinterval()
    try:
        in_short_turns(sys.setswitchinterval, 0.25)
        assert sys.getswitchinterval() == pytest.approx(0.25)
    finally:
        sys.setswitchinterval(usual)


def test_pocl_is_stopped_before_it_runs_out_of_mappings(each_device, tmp_path, monkeypatch):
    each_device.build([storing(20)])
    (limit := tmp_path / "limit").write_text("2000\n")
    monkeypatch.setattr(mappings, "_LIMIT", limit)
    assert stored_by(each_device, storing(20)) == 20
    if "PoCL" in each_device.driver:
        with pytest.raises(OutOfMemoryError, match="of the 2,000 memory mappings"):
            each_device.build([storing(21)])
    else:
        assert stored_by(each_device, storing(21)) == 21


def test_a_corrupt_cache_costs_only_time(each_device, cache):
    source = storing(4)
    each_device.build([source])
    files = [path for path in cache.glob("*/**/*") if path.is_file()]
    assert len(files) == 2
    for path in files:
        path.write_bytes(path.read_bytes()[:-3])
        forget(each_device)
        assert each_device.build([source]) == 1
    assert stored_by(each_device, source) == 4


def test_an_unwritable_cache_costs_only_time(device, cache):
    cache.write_text("a file, where a folder should be")
    assert stored_by(device, storing(5)) == 5


def test_the_memory_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(build, "MAX_KERNELS_IN_MEMORY", 2)
    forget(device)
    sources = [storing(value) for value in (6, 7, 8)]
    device.build(sources)
    assert [stored_by(device, source) for source in sources] == [6, 7, 8]
    assert len(device._session.builder._built) == 2


def test_a_failed_build_names_the_kernel_and_saves_its_source(each_device):
    broken = storing("no_such_name")
    with pytest.raises(DeviceError, match=f"(?s){broken.entry}.*no_such_name") as caught:
        each_device.build([storing(9), broken])
    saved = re.search(r"its source is in (.*)", str(caught.value))[1]
    assert broken.text in Path(saved).read_text()


@pytest.fixture
def workers(device, monkeypatch):
    """The device's builder has two processes, and no worker yet."""
    builder, workers = device._session.builder, Workers(device.identity, patience=60)
    monkeypatch.setattr(builder, "workers", workers)
    monkeypatch.setattr(builder, "_max_processes", lambda: 2)
    yield workers
    workers.dismiss_all()


@pytest.fixture
def replies(monkeypatch):
    """For each batch that went to a worker: the worker, and whether it gave a binary."""
    seen = []

    def recorded(worker, unit, compile=Worker.compile):
        seen.append((worker, bool(binary := compile(worker, unit))))
        return binary

    monkeypatch.setattr(Worker, "compile", recorded)
    return seen


@pytest.mark.parametrize("worker_starts", [True, False])
@pytest.mark.parametrize("kernels", [3, 60])
def test_workers_share_the_compiling(device, monkeypatch, workers, replies, worker_starts, kernels):
    monkeypatch.setattr(batches, "WORKER_START", 1)
    if not worker_starts:
        monkeypatch.setattr("sys.executable", "/no/such/python")
    values = [1000 * kernels + 100 * worker_starts + i for i in range(kernels)]
    assert device.build(map(storing, values)) == kernels
    assert {has_binary for _, has_binary in replies} == {worker_starts}
    forget(device)
    assert device.build(map(storing, values)) == 0
    assert [stored_by(device, storing(value)) for value in values] == values


def test_an_early_worker_serves_later_builds_until_it_dies(device, workers, replies):
    values = list(range(200, 212))
    for start in (0, 4, 8):
        with device.expecting_builds():
            device.build(map(storing, values[start : start + 4]))
        if start == 4:
            replies[0][0]._process.kill()
            replies[0][0]._process.wait()
    (first, second, third), have_binaries = zip(*replies, strict=True)
    assert first is second is not third and all(have_binaries)
    assert [stored_by(device, storing(value)) for value in values] == values


def test_a_broken_kernel_in_a_workers_batch_is_named(device, workers, replies):
    broken = storing("nameless")
    with device.expecting_builds(), pytest.raises(DeviceError, match=broken.entry):
        device.build([storing("220 + 0 + 0 + 0"), broken, storing(221)])
    assert [has_binary for _, has_binary in replies] == [False]


def test_an_idle_worker_is_dismissed_unless_it_was_taken(device):
    workers = Workers(device.identity, patience=0)
    idle, busy = workers.take(), workers.take()
    stale = workers.hold(busy)
    assert workers.take() is busy
    workers.release(stale)
    workers.release(workers.hold(idle))
    while idle._process.returncode is None:
        time.sleep(0.01)
    assert idle._process.returncode == -signal.SIGKILL
    assert busy.is_running and not workers
    busy.dismiss()


@pytest.mark.parametrize(
    ("kernels", "has_worker", "processes"),
    [
        *((1, False, 1), (10, False, 1), (14, False, 2), (60, False, 8)),
        *((2, True, 1), (3, True, 2), (14, True, 2), (60, True, 8)),
    ],
)
def test_workers_start_only_when_there_is_enough_to_do(kernels, has_worker, processes):
    count, shares = batches.share_out(list(map(storing, range(kernels))), 8, has_worker)
    assert count == len(shares) == processes


@pytest.mark.parametrize("processes", [1, 2, 8])
@pytest.mark.parametrize("kernels", [1, 24, 25, 49, 400])
def test_each_kernel_is_in_one_batch_of_bounded_size(kernels, processes):
    sources = [Source("sized", f"{n} " * (n % 7 + 1) ** 4) for n in range(kernels)]
    _, shares = batches.share_out(sources, processes, has_worker=processes > 1)
    assert all(0 < len(share) <= batches.MAX_BATCH for share in shares)
    assert sorted(x.text for share in shares for x in share) == sorted(x.text for x in sources)


@pytest.mark.parametrize("kernels", [16, 96])
def test_kernels_that_share_a_function_stay_together(kernels):
    sources = [Source("gemm", f"#define SHARED_strip{n % 4}\n{n:03}") for n in range(kernels)]
    _, shares = batches.share_out(sources, 2, has_worker=True)
    assert sum(len({x.text.split()[1] for x in share}) for share in shares) <= len(shares) + 3


def test_long_kernels_get_a_process_each():
    sources = [Source("chain", str(n) * 200_000) for n in range(4)] + [storing(0)]
    _, shares = batches.share_out(sources, 8, has_worker=True)
    assert max(sum(x.template == "chain" for x in share) for share in shares) == 1


def test_intels_cpu_runtime_gets_no_lifetime_marks(each_device):
    if "Intel" not in each_device.driver or each_device.kind != "cpu":
        pytest.skip("only there do they cost much")
    text = """INLINE int twice(int x) { const int y = 2 * x; return y; }
KERNEL(1) ENTRY(__global int *out) {
      for (int i = 0; i < 3; i++) { const int term = twice(i); *out += term; }
    }"""
    source, built = Source("sum", text), each_device._session.builder._built
    each_device.build([source, storing(40)])
    each_device.build([lone := Source("sum", f"{text}\n")])
    assert [b"llvm.lifetime" in built[x.digest][0].binary() for x in (source, lone)] == [0, 1]
    assert stored_by(each_device, source) == 5


def test_no_copy_across_threads_is_built_for_a_group_of_one(each_device):
    if "Intel" not in each_device.driver or each_device.kind != "cpu":
        pytest.skip("only Intel's CPU runtime builds one")
    text = """KERNEL(1) ENTRY(__global float16 *x, int run) {
      for (int i = 0; i < run; i++) x[(get_group_id(0) + get_local_id(0)) * run + i] *= x[i] + 1;
    }"""
    hinted = translation_unit([Source("scale", text)])
    where = each_device._session.builder._where
    units = hinted, hinted.replace("#ifdef cl_intel_vec_len_hint", "#if 0")
    own, plain = (len(Module.from_source(*where, unit).binary()) for unit in units)
    assert own < 0.8 * plain


def test_one_thread_compiles_for_all(device, monkeypatch):
    threads, make = set(), Module.__init__
    monkeypatch.setattr(Module, "__init__", lambda *x: threads.add(get_native_id()) or make(*x))
    for value in (300, 301):
        device.build([storing(value)])
    assert stored_by(device, storing(302)) == 302
    assert len(threads) == 1


def test_retargeting_uncovers_hopper_instructions():
    ptx = f".target sm_90, texmode_independent\n{HOPPER_MARK}wgmma.fence;".encode()
    assert retarget_to_sm90a(ptx) == b".target sm_90a, texmode_independent\nwgmma.fence;"
