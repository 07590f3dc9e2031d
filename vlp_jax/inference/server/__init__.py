"""The server of `vlp-jax serve`, on Starlette and uvicorn. docs/serving.md describes its API.

`access.py` decides whether a request may pass. `app.py` reads it and checks its limits, and `service.py`, which knows
nothing of HTTP, answers it. `static/` is the page. `running.py` listens.
"""
