"""Self-contained HTML pages of runs. Nothing here knows a system, loads a model, or imports JAX."""
