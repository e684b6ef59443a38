"""clDNN's detection and other special primitives. `anydnn.ops` exports them with the rest."""
