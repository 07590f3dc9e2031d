"""Models that run without this package: as ONNX graphs or in sentence-transformers, each with a model card.

A dual encoder describes itself with the types of `portable.py`. `templates/` has the programs that are copied into an
export. PyTorch files are written by `weights/export.py`, since they need only a key table.
"""
