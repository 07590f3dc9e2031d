"""What a run says after its table of scores."""

import shlex
from collections.abc import Callable
from pathlib import Path

from vlp_jax.train.checkpoints import saved_steps
from vlp_jax.train.settings import Settings


def closing_words(settings: Settings, workdir: Path, advice: Callable[[str, str], str], demo: str, prepare: str) -> str:
    """`advice` gets a trained model and its data, both quoted for a shell. `prepare` makes real data like `demo`."""
    if settings.data.path == demo:
        then = (
            f"These scores are on synthetic {demo.removeprefix('demo:')}. Next, train on your own data:\n"
            f"  vlp-jax prepare {prepare} --out my-data\n"
            f"  python -m vlp_jax.main --config={settings.recipe}:small --config.data.path=my-data"
        )
    elif not saved_steps(workdir):
        then = "Next, train on from this model: the same command without --mode=eval, in a new --workdir."
    else:
        then = advice(shlex.quote(f"{workdir}@best"), shlex.quote(settings.data.path))
    return f"All figures are in {workdir / 'eval.json'}.\n{then}"
