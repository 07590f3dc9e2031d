"""PyTorch files, key tables and model folders. Each network is known here only as a `ModelFamily`."""
