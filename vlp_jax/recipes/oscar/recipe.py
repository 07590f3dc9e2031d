"""What all of Oscar's recipes have in common."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from vlp_jax.console import log
from vlp_jax.data.mixing import Source
from vlp_jax.errors import UserError
from vlp_jax.imagetext.recipe import Intake, PairRecipe, role_in_stack
from vlp_jax.recipes.oscar.model import Oscar, OscarConfig
from vlp_jax.recipes.oscar.settings import OscarSettings
from vlp_jax.recipes.oscar.starting import KINDS, starting_model
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Role
from vlp_jax.weights.folder import Model, ModelCard


class OscarRecipe(PairRecipe):
    kinds = KINDS
    trains: ClassVar[str]  # a value of `OscarConfig.task`
    unused: ClassVar[tuple[str, ...]] = ()
    model: Oscar

    @classmethod
    def starting_model(cls, settings: OscarSettings) -> Model:
        return starting_model(settings, cls.unused)

    def __init__(self, settings: OscarSettings, card: ModelCard, generated: int | None = None) -> None:
        config = OSCAR.config_of(card)
        if config.task != self.trains:
            raise UserError(
                f"{settings.init or 'The model'} was trained for {config.task}, so it has no head for {self.trains}. "
                "Train it for that first: the same command without --mode=eval."
            )
        config = with_length(config, generated)
        slots = config.lengths.caption if config.task == "captioning" else config.lengths.text
        super().__init__(settings, card, Intake(slots, config.feature_width, 0, config.max_regions))
        dtype = activation_dtype(settings.precision)
        self.model = Oscar(config, settings.model.dropout, dtype, settings.model.attention_dropout)

    def role(self, path: str) -> Role:
        return role_in_stack(path, self.model.config.trunk.layers, not path.startswith(self.unused))

    def sources(self) -> Sequence[Source]:
        sources = super().sources()
        for source in sources:
            pairs = source.task.pairs  # type: ignore[attr-defined]
            counts = {
                "captions are empty, and are left out": (pairs.caption_lengths == 0).sum(),
                "images have no regions": (pairs.region_counts == 0).sum(),
                "images have no tags": (pairs.tag_lengths == 0).sum() if self.model.config.lengths.tags else 0,
            }
            for fact, count in counts.items():
                if count:
                    log.info(f"{source.dataset}: {count:,} {fact}.")
        return sources

    def predict_command(self, model: str, data: str) -> str:
        images = "photo.jpg" if self.main.features.from_photos else f"{data} --split {self.settings.eval_split}"
        return f"vlp-jax predict {model} {images}"

    def data_file(self, name: str) -> Path:
        """As the original does, this looks in the data's folder too."""
        given = Path(name).expanduser()
        return self.main.root / name if not given.exists() and (self.main.root / name).exists() else given

    def eval_logs(
        self, entries: Sequence[Mapping[str, Any]], keys: Mapping[str, str], best: str, scale: float
    ) -> dict[str, Any]:
        """The original's eval_logs.json. `keys` has our figure for each of its names."""
        logs: list[dict[str, Any]] = []
        ours = {name: f"{self.settings.eval_split}/{key}" for name, key in keys.items()}
        for entry in entries:
            if ours[best] in entry:
                figures = {name: scale * entry[key] for name, key in ours.items()}
                record = max(figures[best], logs[-1][f"best_{best}"] if logs else 0)
                logs.append(
                    {"epoch": entry["train/epoch"], "global_step": entry["step"], **figures, f"best_{best}": record}
                )
        return {"eval_logs.json": logs}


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
