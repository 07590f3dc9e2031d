"""From `config.init` to the model that a run with a user's head starts from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.heads.head import Head
from vlp_jax.heads.model import HEAD, HeadConfig, HeadOnTrunk, build_head
from vlp_jax.heads.trunk import Trunk, trunk_type
from vlp_jax.nn.parameters import initialise_missing, parts_of, shapes_of
from vlp_jax.train.starting import Start, open_start
from vlp_jax.train.user_network import fields_of
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model
from vlp_jax.weights.sizes import warn_of_assumed_heads
from vlp_jax.weights.tables import Weights


def starting_model(
    head_type: type[Head],
    fields: Mapping[str, Any],
    init: str,
    tokenizer: str,
    trunks: Sequence[type[Trunk]],
    families: Sequence[ModelFamily],
) -> Model:
    """Return a new run's card and weights. The arguments between the head and the trunks are settings.

    If `init` is itself a run with a head, the fields that this head has and the weights that fit it are kept too.
    """
    start = open_start(init, families)
    if start.card is None:
        raise UserError(
            f"{head_type.__name__} needs a pretrained model under it. "
            "Set config.init to a workdir, a model folder, a PyTorch checkpoint or a hub name."
        )
    card, earlier = start.card, start.config_as(HEAD)
    if earlier:
        card = earlier.trunk_card(card)
        fields = {key: value for key, value in earlier.fields.items() if key in fields_of(head_type)} | dict(fields)
    warn_of_assumed_heads(init, card)
    chosen = trunk_type(init, card.kind, trunks)
    card = dataclasses.replace(card, tokenizer=chosen.tokenizer_of(init, card, tokenizer))
    head = build_head(head_type, fields, jnp.float32)
    trunk = chosen(init, card, head.inputs, 0.0, jnp.float32)
    head_shapes = HeadOnTrunk(head, trunk).head_shapes

    weights = _trunk_weights(start, trunk)
    shapes = {path: weight.shape for path, weight in weights.items()} | head_shapes
    if earlier:
        weights |= {path: start.weights[path] for path, _ in head_shapes.items() & earlier.shapes.items()}
        if fresh := sorted(head_shapes.keys() - weights.keys()):
            log.warning(f"{init} has nothing that fits {some(fresh)}, so those start afresh.")
    config = HeadConfig(card.kind, card.config, head_type.__name__, head.inputs, dict(fields), shapes)
    return Model(dataclasses.replace(card, kind=HEAD.name, config=dataclasses.asdict(config)), weights)


def _trunk_weights(start: Start, trunk: Trunk) -> Weights:
    """Return the weights that the trunk reads. Only a pooler, which many files of BERT lack, may start afresh."""
    paths = [path for path in shapes_of(trunk.network) if path.startswith(trunk.parts)]
    missing = [path for path in paths if path not in start.weights]
    if lacking := [path for path in missing if "/pooler/" not in path]:
        raise UserError(
            f'{start.name} lacks {some(parts_of(lacking), 3)}, which a head with inputs = "{trunk.inputs}" needs. '
            "Set config.init to the whole pretrained model."
        )
    if missing:
        log.warning(f"{start.name} has no pooler, so the layer that makes features.pooled starts afresh.")
    weights = start.weights | jax.device_get(initialise_missing(trunk.network, start.weights, seed=0, paths=paths))
    return {path: weights[path] for path in paths}
