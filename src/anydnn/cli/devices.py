"""`anydnn devices`"""

from __future__ import annotations

from dataclasses import asdict

from anydnn import runtime
from anydnn.cli.options import JsonOption
from anydnn.cli.printing import device_record, print_json, print_table


def devices(as_json: JsonOption = False) -> None:
    """List the devices, best first, and say why any was skipped."""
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
