"""Loads a model from whatever `config.init` or a command's MODEL may name."""

import re
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import hub
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.weights import folder
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.family import CUSTOM_FAMILY, ModelFamily, family_named

HEAD_FAMILY = "head"  # The family of every model with a user's own head. The catalogue does not list it.


def load_model(name: str, families: Sequence[ModelFamily], *, lazy: bool = False) -> folder.Model:
    """Load the model that `name` stands for.

    That is a model folder, a PyTorch file or folder, a hub NAME[@REVISION], or a workdir as DIR[@best|@last|@STEP].
    With `lazy`, weights stay in their file until they are used. That is for a model whose values were checked before.
    """
    path, which = split_checkpoint(name)
    if not folder.has_card(path):
        if which:
            raise UserError(f"{path} is not a workdir, so @{which} names nothing. Check the path.")
        return convert(name, families, Hints(), lazy=lazy)

    card = folder.read_card(path)
    _require_kind(name, card, families)
    if which or not (path / folder.WEIGHTS).exists():
        from vlp_jax.train.checkpoint import storage  # Orbax takes long to import, and only a run needs it.

        return load_checkpoint(path, storage.find_step(path, which or "last"), families)
    model = folder.read_model(path, lazy=lazy, card=card)
    family = family_named(model.card.kind, families)
    shapes = family.expected_shapes(family.config_of(model.card), cached=lazy)
    misfits = [key for key, weight in model.weights.items() if weight.shape != shapes.get(key)]
    if misfits:
        raise UserError(
            f"{path / folder.WEIGHTS} does not fit {folder.CARD} at {some(misfits)}. Convert the model again."
        )
    return model


def _require_kind(name: str, card: folder.ModelCard, families: Sequence[ModelFamily]) -> None:
    """Refuse a model that is of none of the families."""
    kind, kinds = card.kind, [family.name for family in families]
    if kind == HEAD_FAMILY and kind not in kinds:
        head = card.config.get("head", "YourHead")
        raise UserError(
            f"{name} has a head of your own, {head}, and a stored model never holds code. "
            f'Open it from Python with that class: vlp_jax.load("{name}", head={head}).'
        )
    if kinds == [CUSTOM_FAMILY] and kind != CUSTOM_FAMILY:
        raise UserError(
            f"{name} is of the kind {kind}, and a CustomRecipe reads only the runs of such recipes. "
            "To build on a pretrained model, write a vlp_jax.Head (docs/heads.md)."
        )
    if kind not in (*kinds, CUSTOM_FAMILY):  # `family_named` says how to open a user's own model.
        raise UserError(f"{name} is of the kind {kind}, and a {' or '.join(kinds)} model is needed here. Name one.")


def load_checkpoint(workdir: Path, step: int, families: Sequence[ModelFamily]) -> folder.Model:
    """Load the model of one step of a workdir. `find_step` must have found that step to be whole."""
    from vlp_jax.train.checkpoint import storage

    card = folder.read_card(workdir)
    family = family_named(card.kind, families)
    shapes = family.shapes(family.config_of(card))
    log.info(f"{workdir}: the weights of step {step}" if step else f"{workdir}: the starting weights")
    return folder.Model(card, storage.read_weights(workdir, step, shapes), step)


def split_checkpoint(name: str) -> tuple[Path, str | None]:
    """Return DIR@WHICH in its two parts. A path as it stands, or a hub's NAME@REVISION, stays whole."""
    path = Path(name).expanduser()
    match = re.fullmatch(r"(.+)@(\w+)", name)
    if not match or path.exists() or hub.is_name(name):
        return path, None
    return Path(match[1]).expanduser(), match[2]
