"""The other end of `workers.compile_in_worker`."""

from __future__ import annotations

import base64
import json
import os
import sys

from anydnn.runtime.binary import Module
from anydnn.runtime.drivers import listings


def main() -> None:
    request = json.load(sys.stdin)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Drivers print.
    device = next(item.device for item in listings() if item.identity == request["identity"])

    import pyopencl as cl  # Only now: `listings` prepares its loader.

    context = cl.Context([device])
    binaries = [Module.from_source(context, device, unit).binary() for unit in request["units"]]
    for binary in binaries:
        # NVIDIA assembles PTX as it loads it, and caches the result where the parent will find it.
        Module.from_binary(context, device, binary)
    with replies:
        json.dump([base64.b64encode(binary).decode() for binary in binaries], replies)
    os._exit(0)  # The parent is waiting, and a driver takes its time to unload.


if __name__ == "__main__":
    main()
