"""The `query` case: one sentence to its vector, by the text tower of `retrieval:small` against that of SigLIP 2."""

import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.results import summarised
from benchmarks.script import script
from vlp_jax import opening
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.console import log
from vlp_jax.data.demo import SHAPES
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.nn.parameters import complete
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.predictor import Retriever
from vlp_jax.recipes.lightningdot.recipe import Retrieval
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.weights.folder import Model

_QUERIES = 4 * (
    "a red kite",
    "two children on a swing",
    "a brown dog runs through deep snow",
    "an old man reads a newspaper on a park bench",
    "three women in yellow raincoats wait for a bus in heavy rain",
    "a cyclist with a blue helmet rides down a steep forest track while a small crowd watches from behind a fence",
)


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Time each query alone, with its tokenising. The baseline is the quicker of SigLIP 2 here and in transformers."""
    dtype = activation_dtype("auto").name
    student, teacher = _student(), opening.load_dual_encoder(DEFAULT_MODEL)
    log.info("Compiling and warming up all sides.")
    with script(torch_python, "torch_siglip", {"model": DEFAULT_MODEL, "dtype": dtype}, scratch) as baseline:
        versions = baseline.answer()

        def one_round() -> dict[str, float]:
            seconds = {
                "seconds": _seconds(student),
                "siglip_seconds": _seconds(teacher),
                "transformers_seconds": sum(baseline.ask(["embed_texts", [query]]) for query in _QUERIES),
            }
            ratio = min(seconds["siglip_seconds"], seconds["transformers_seconds"]) / seconds["seconds"]
            return {"ratio": ratio} | {name: total / len(_QUERIES) for name, total in seconds.items()}

        one_round()
        results = [one_round() for _ in range(rounds)]
    return summarised(results) | versions | {"precision": dtype}


def _student() -> Retriever:
    """Return the preset's model as a run starts it. Training does not change its speed."""
    settings = check_settings(Retrieval.settings_type, read_config("retrieval:small", {"data.path": SHAPES}))
    start = Retrieval.starting_model(settings)
    weights = complete(TwoTowers(LIGHTNINGDOT.config_of(start.card)), start.weights, settings.seed)
    return Retriever("retrieval:small", Model(start.card, jax.device_get(weights)))


def _seconds(model: DualEncoder) -> float:
    began = time.perf_counter()
    for query in _QUERIES:
        model.embed_texts([query])
    return time.perf_counter() - began
