"""An embedding and the product that it is tied to keep one copy of their table."""

import numpy as np
import pytest

import anydnn
from tests.support import error, noise
from tests.support.onnx_helpers import parse

WORDS, FEATURES = 4099, 130
TABLE = noise(WORDS, FEATURES)
# The nodes that make the table and the weights of `stored`, and whether they then hold the same.
SPELLINGS = {
    "by rows": ("table = Identity(stored) weights = Transpose(stored)", TABLE, True),
    "by columns": ("table = Transpose(stored) weights = Identity(stored)", TABLE.T.copy(), True),
    "merely reshaped": ("table = Identity(stored) weights = Reshape(stored, shape)", TABLE, False),
}


@pytest.mark.parametrize(
    ("spelling", "options"),
    [
        ("by rows", {}),
        ("by columns", {"portable": True, "precision": "float16"}),
        ("merely reshaped", {}),
    ],
)
def test_one_copy_serves_prompts_and_tokens(device, spelling, options):
    nodes, stored, is_tied = SPELLINGS[spelling]
    graph = f"""g (int64[1, n] ids) => (float[] y) {{
        {nodes} rows = Gather(table, ids) y = MatMul(rows, weights) }}"""
    proto = parse(graph, stored=stored, shape=np.array([FEATURES, WORDS]))
    model = anydnn.load(proto, device=device, **options)
    weights = TABLE.T if is_tied else TABLE.reshape(FEATURES, WORDS)
    for ids in (np.array([[-1]]), np.arange(0, WORDS, 200)[None]):
        wanted = TABLE[ids].astype(float) @ weights
        assert error(model(ids=ids), wanted) < (1e-3 if options else 1e-6)
    if not device.target.matrix_instructions:
        assert len(model.store.copies) == (1 if is_tied else 2)
