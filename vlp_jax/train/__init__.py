"""The engine: everything about training that is the same for every recipe."""
