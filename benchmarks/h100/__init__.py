"""Estimates for an H100, from XLA's compiler for that card. They need no GPU, and none of them is a measurement."""
