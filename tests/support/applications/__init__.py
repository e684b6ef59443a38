"""Programs that use applications of onnxruntime as their manuals do, and know nothing of anydnn."""
