"""From stored examples to fixed-shape packs. Plain NumPy, because it runs in worker processes."""
