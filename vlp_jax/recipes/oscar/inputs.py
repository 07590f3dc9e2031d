"""What an Oscar model reads: its lengths, tags and attention mask, as it was trained or as the settings ask."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from vlp_jax.console import log
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.errors import UserError
from vlp_jax.recipes.oscar.model import ClassifierConfig, OscarConfig
from vlp_jax.recipes.oscar.settings import CaptioningSettings, OscarSettings
from vlp_jax.recipes.oscar.tasks import Lengths

# The options of config.model, and the fields that they set.
_CLASSIFIER_OPTIONS = {"att_mask_type": "mask"}
_LENGTH_OPTIONS = {"max_seq_length": "text", "max_seq_a_length": "caption", "add_od_labels": "tags"}

C = TypeVar("C", Lengths, ClassifierConfig)


def with_input_options(config: OscarConfig, settings: OscarSettings, *, trained: bool) -> OscarConfig:
    """Return the config with the inputs that the settings ask for. A change warns if the model is `trained`."""

    def overridden(part: C, options: Mapping[str, str]) -> C:
        for option, field in options.items():
            asked = getattr(settings.model, option, None)
            current = getattr(part, field)
            if asked is None or asked == current:
                continue
            if trained:
                log.warning(
                    f"The model was trained with {option}={current}, and config.model.{option} gives it {asked}. "
                    f"To keep its own, set --config.model.{option}=None."
                )
            part = dataclasses.replace(part, **{field: asked})
        return part

    if config.classifier:
        config = dataclasses.replace(config, classifier=overridden(config.classifier, _CLASSIFIER_OPTIONS))
    config = dataclasses.replace(config, lengths=overridden(config.lengths, _LENGTH_OPTIONS))
    return with_length(config, settings.max_gen_length if isinstance(settings, CaptioningSettings) else None)


def with_length(config: OscarConfig, generated: int | None) -> OscarConfig:
    """Return the config with this length of generated captions, or with None its own.

    It also refuses lengths that do not agree with each other or with the position table.
    """
    lengths = dataclasses.replace(config.lengths, generated=generated or config.lengths.generated)
    captioning = config.task == "captioning"
    if captioning and lengths.tags and lengths.tag_slots < 2:
        raise UserError(
            f"max_seq_a_length={lengths.caption} leaves no room for tags in max_seq_length={lengths.text}. "
            "Raise config.model.max_seq_length, or set config.model.add_od_labels=False."
        )
    needed = max(lengths.caption, lengths.generated) + lengths.tag_slots if captioning else lengths.text
    if needed > config.trunk.positions:
        options = "max_seq_length or max_gen_length" if captioning else "max_seq_length"
        raise UserError(
            f"The caption and the tags need {needed} positions, and the model has {config.trunk.positions}. "
            f"Lower {options}."
        )
    return dataclasses.replace(config, lengths=lengths)


def needs_tags(config: OscarConfig, trained_on: FeatureInfo | None) -> bool:
    """Return whether the model reads tags, and is known to have had them in training."""
    return config.lengths.tags and trained_on is not None and trained_on.has_tags
