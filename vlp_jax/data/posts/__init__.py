"""Posts: short texts with an optional image, and labels of their aspects and sentiment."""
