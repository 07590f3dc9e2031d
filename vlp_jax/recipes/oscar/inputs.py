"""The settings that change what a model reads and not its weights, so that evaluation follows them too."""

import dataclasses
from typing import Any, TypeVar

from vlp_jax.console import log
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.errors import UserError
from vlp_jax.recipes.oscar.model import Classifier, OscarConfig
from vlp_jax.recipes.oscar.settings import CaptioningSettings, OscarSettings
from vlp_jax.recipes.oscar.views import Lengths

D = TypeVar("D", Lengths, Classifier)
_FIELDS = {"max_seq_length": "text", "max_seq_a_length": "caption", "add_od_labels": "tags", "att_mask_type": "mask"}


def as_asked(config: OscarConfig, settings: OscarSettings, trained: bool) -> OscarConfig:
    """`trained` says that the weights have learnt the inputs of `config`."""

    def followed(earlier: D) -> D:
        for key, field in _FIELDS.items():
            wanted, own = getattr(settings.model, key, None), getattr(earlier, field, None)
            if None not in (wanted, own) and wanted != own:
                if trained:
                    log.warning(
                        f"The model was trained with {key}={own}, and config.model.{key} gives it {wanted}. "
                        f"To keep its own, set --config.model.{key}=None."
                    )
                earlier = changed(earlier, **{field: wanted})
        return earlier

    classifier = config.classifier and followed(config.classifier)
    config = dataclasses.replace(config, lengths=followed(config.lengths), classifier=classifier)
    return with_length(config, settings.max_gen_length if isinstance(settings, CaptioningSettings) else None)


def mostly_tagged(pairs: Pairs) -> bool:
    return 2 * int((pairs.tag_lengths > 0).sum()) > len(pairs.tag_lengths)


def needs_tags(config: OscarConfig, trained_on: FeatureInfo | None) -> bool:
    """Whether the model reads tags, and is known to have had them in training."""
    return config.lengths.tags and trained_on is not None and trained_on.has_tags


def changed(earlier: D, **wanted: Any) -> D:
    return dataclasses.replace(earlier, **{name: value for name, value in wanted.items() if value is not None})


def with_length(config: OscarConfig, generated: int | None) -> OscarConfig:
    """Also checks that the lengths agree with each other and with the position table."""
    lengths = dataclasses.replace(config.lengths, generated=generated or config.lengths.generated)
    captions = config.task == "captioning"
    if captions and lengths.tags and lengths.tag_slots < 2:
        raise UserError(
            f"max_seq_a_length={lengths.caption} leaves no room for tags in max_seq_length={lengths.text}. "
            "Raise config.model.max_seq_length, or set config.model.add_od_labels=False."
        )
    needed = max(lengths.caption, lengths.generated) + lengths.tag_slots if captions else lengths.text
    if needed > config.trunk.positions:
        raise UserError(
            f"The caption and the tags need {needed} positions, and the model has {config.trunk.positions}. "
            f"Lower max_seq_length{' or max_gen_length' if captions else ''}."
        )
    return dataclasses.replace(config, lengths=lengths)
