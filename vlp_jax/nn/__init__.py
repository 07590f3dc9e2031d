"""Layers and losses. Shapes in names: B rows, L row length, T tokens, M scored positions, D width, H heads."""
