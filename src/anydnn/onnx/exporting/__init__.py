"""From a Topology to an ONNX file.

A primitive that has an operator of its own becomes that (`primitives`). Any other gives way to its
expansion, whose core ops each have a translation (`core`, `scalars`). Translations are themselves
graphs, of `operators`, and the `writer` turns those into protobuf.
"""
