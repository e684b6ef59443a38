"""Graph-to-graph passes. `compiler/pipeline.py` lists their order."""
