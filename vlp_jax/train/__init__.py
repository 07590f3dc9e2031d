"""The engine: everything about training that is the same for every recipe.

Start at `trainer.py`. It makes a `run_plan`, and the `loop` then takes packs from the `loader` to the `step`, which
computes `gradients` and applies one of the `optimizers`. `recipe.py` is what a system gives to all of this.
"""
