"""Self-contained HTML pages of runs. Nothing here loads a model, or imports JAX."""
