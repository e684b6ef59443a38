"""`anydnn devices`"""

from __future__ import annotations

import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated

import typer

from anydnn import runtime
from anydnn.cli.options import DeviceOption, JsonOption
from anydnn.cli.printing import (
    device_record,
    device_title,
    print_facts,
    print_json,
    print_table,
    printable,
)
from anydnn.errors import DeviceError, InputError


def devices(
    check: Annotated[
        bool, typer.Option("--check", help="Test and time one device, as a report for a bug.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the devices, best first, and say why any was skipped."""
    if check:
        _check(runtime.select_device(device), as_json)
        return
    if device:
        raise InputError("--device says which one to check, so it needs --check")
    working, skipped = runtime.devices(), runtime.skipped_devices()
    if as_json:
        records = [
            {"index": position, **device_record(device), **asdict(device.target)}
            for position, device in enumerate(working)
        ]
        print_json({"devices": records, "skipped": [item._asdict() for item in skipped]})
        return
    rows = [(i, device.kind, device.name, device.driver) for i, device in enumerate(working)]
    print_table(("index", "kind", "name", "driver"), rows)
    for name, reason in skipped:
        print(f"\nSkipped {name}: {reason}")
    if working[0].kind == "reference":
        print(f"\nNo OpenCL device works. {runtime.INSTALL_ADVICE}")


def _check(device: runtime.Device, as_json: bool) -> None:
    """Each line is printed at once, so that a driver's crash leaves the report up to there."""
    from anydnn.report import checkup, roofline

    if device.kind == "reference":
        raise DeviceError(f"there is no OpenCL device to check. {runtime.INSTALL_ADVICE}")
    target, findings = device.target, []
    facts = {
        "anydnn": f"{version('anydnn')}, Python {platform.python_version()}, {platform.platform()}",
        "device": device_title(device),
        "family": target.family or target.kind,
        "limits": f"{target.compute_units} cores, groups of {target.max_group_size}, "
        f"{target.local_bytes:,} local bytes, buffers of {target.max_buffer_bytes:,}",
    }
    if not as_json:
        print_facts(facts.items())
        print(flush=True)
    for finding in checkup.findings(device):
        findings.append(finding)
        if not as_json:
            mark = "ok" if finding.is_sound else "FAILED"
            print(f"{mark:8}{finding.subject:42}{printable(finding.details)}", flush=True)
    rates = {"bandwidth, GB/s": roofline.bandwidth(device) / 1e9}
    for dtype in ("float32", "float16"):
        rates[f"{dtype} product, GFLOP/s"] = roofline.product_rate(device, dtype) / 1e9
    if as_json:
        print_json({**facts, "findings": [x._asdict() for x in findings], "rates": rates})
    else:
        print()
        print_facts((name, f"{rate:,.1f}") for name, rate in rates.items())
    if failed := sum(not finding.is_sound for finding in findings):
        raise DeviceError(f"{failed} of {len(findings)} checks failed")
