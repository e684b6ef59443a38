"""anydnn beside its peers. Run `python -m benchmarks --help`."""

import os

# onnxruntime reads these as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CI"] = "true"
