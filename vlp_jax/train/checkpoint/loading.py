"""Opens whatever `init` names."""

import re
from collections.abc import Sequence
from pathlib import Path

import jax

from vlp_jax import hub
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.train.checkpoint import reading
from vlp_jax.weights import folder
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.family import ModelFamily, family_named


def split_checkpoint(name: str) -> tuple[Path, str | None]:
    """Returns DIR@WHICH in its two parts. A path as it stands, or a hub's NAME@REVISION, stays whole."""
    path = Path(name).expanduser()
    found = re.fullmatch(r"(.+)@(\w+)", name)
    if not found or path.exists() or hub.is_name(name):
        return path, None
    return Path(found[1]).expanduser(), found[2]


def load_model_of_family(name: str, kind: ModelFamily) -> folder.Model:
    path = split_checkpoint(name)[0]
    model = None if folder.has_card(path) else load_model(name, (kind,))
    if (found := (model.card if model else folder.read_card(path)).kind) != kind.name:
        raise UserError(f"{name} is of the kind {found}, and a {kind.name} model is needed here. Name one.")
    return model or load_model(name, (kind,))


def load_model(name: str, families: Sequence[ModelFamily]) -> folder.Model:
    """Load the model that `name` stands for.

    That is a model folder, a PyTorch file or folder, a hub NAME[@REVISION], or a workdir as DIR[@best|@last|@STEP].
    """
    path, which = split_checkpoint(name)
    if not folder.has_card(path):
        if which:
            raise UserError(f"{path} is not a workdir, so @{which} names nothing. Check the path.")
        return convert(name, families, Hints())

    if which or not (path / folder.WEIGHTS).exists():
        return load_checkpoint(path, reading.find_step(path, which or "last"), families)
    model = folder.read_model(path)
    shapes = _shapes(model.card, families)
    if odd := [p for p, weight in model.weights.items() if p not in shapes or weight.shape != shapes[p].shape]:
        raise UserError(f"{path / folder.WEIGHTS} does not fit {folder.CARD} at {some(odd)}. Convert the model again.")
    return model


def load_checkpoint(workdir: Path, step: int, families: Sequence[ModelFamily]) -> folder.Model:
    """Of a step that `checkpoints.find_step` has found to be whole."""
    card = folder.read_card(workdir)
    shapes = _shapes(card, families)
    log.info(f"{workdir}: the weights of step {step}")
    return folder.Model(card, reading.read_weights(workdir, step, shapes), step)


def _shapes(card: folder.ModelCard, families: Sequence[ModelFamily]) -> dict[str, jax.ShapeDtypeStruct]:
    kind = family_named(card.kind, families)
    return shapes_of(kind.build(kind.config_of(card)))
