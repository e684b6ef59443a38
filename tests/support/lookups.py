"""A model that an index out of range makes fail."""

from tests.support import noise
from tests.support.onnx_helpers import parse

TABLE, MATRIX = noise(50, 16), noise(16, 16)


def lookups():
    graph = """g (int64[N] ids) => (float[N, 16] y) {
        [lookup] rows = Gather(table, ids)  p = MatMul(rows, matrix)  y = Softmax(p)
    }"""
    return parse(graph, table=TABLE, matrix=MATRIX)
