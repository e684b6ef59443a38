"""The other end of a `workers.Worker`."""

from __future__ import annotations

import base64
import json
import os
import sys

from anydnn.runtime.binary import Module
from anydnn.runtime.drivers import listings
from anydnn.runtime.workers import replies


def main() -> None:
    reply = replies()
    listing = next(item for item in listings() if item.identity == sys.argv[1])

    import pyopencl as cl  # Only now: `listings` prepares its loader.

    context = cl.Context([device := listing.device])
    # A driver's first build loads its compiler, which is best done before the request comes.
    Module.from_source(context, device, "__kernel void first(void) {}")
    for line in sys.stdin:
        binary = Module.from_source(context, device, json.loads(line)).binary()
        if not listing.is_cpu:
            # NVIDIA assembles PTX as it loads it, and caches the result where the parent finds it.
            Module.from_binary(context, device, binary)
        print(json.dumps(base64.b64encode(binary).decode()), file=reply, flush=True)
    os._exit(0)  # A driver takes its time to unload.


if __name__ == "__main__":
    main()
