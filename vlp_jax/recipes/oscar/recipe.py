"""What all of Oscar's recipes have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from vlp_jax.console import log
from vlp_jax.data.corpus import HeldOutCorpus
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.recipes.oscar.settings import OscarSettings
from vlp_jax.recipes.oscar.starting import FAMILIES, as_asked, needs_tags, starting_model
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.recipe import InputLimits, PairRecipe, rule_in_stack
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule
from vlp_jax.weights.folder import Model, ModelCard

_EVAL_LOGS = "eval_logs.json"


class OscarRecipe(PairRecipe):
    families, report_files = FAMILIES, (_EVAL_LOGS,)
    trains: ClassVar[str]  # a value of `OscarConfig.task`
    unused: ClassVar[tuple[str, ...]] = ()
    model: Oscar

    @classmethod
    def starting_model(cls, settings: OscarSettings) -> Model:
        return starting_model(settings, cls.unused)

    def __init__(self, settings: OscarSettings, card: ModelCard) -> None:
        config = OSCAR.config_of(card)
        if config.task != self.trains:
            raise UserError(
                f"{settings.init or 'The model'} was trained for {config.task}, so it has no head for {self.trains}. "
                f"Train oscar_{self.trains.removesuffix('ing')} from it first."
            )
        config = as_asked(config, settings, trained=True)
        slots = config.lengths.caption if config.task == "captioning" else config.lengths.text
        super().__init__(settings, card, InputLimits(slots, config.feature_width, 0, config.max_regions))
        dtype = activation_dtype(settings.precision)
        self.model = Oscar(config, settings.model.dropout, dtype, settings.model.attention_dropout)

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if not needs_tags(self.model.config, self.trained_on):
            return
        for split in splits:
            if split in self.main.splits and not self.main.pairs(split, self.tokenizer, 1).tag_lengths.any():
                raise UserError(
                    f"The model is trained with its images' tags, and {split} of {self.main.root} has none. "
                    "Give data with tags, or do without them: --config.model.add_od_labels=False."
                )

    def parameter_rule(self, path: str) -> ParameterRule:
        return rule_in_stack(
            path, self.model.config.trunk.layers, not path.startswith((*self.unused, "trunk/regions/fixed_"))
        )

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
        if self.main.features.from_photos:
            return f"vlp-jax predict {model} photo.jpg"
        if isinstance(self.main, HeldOutCorpus):  # Only a run knows its `val`.
            return f"vlp-jax predict {model} {data}"
        return f"vlp-jax predict {model} {data} --split {self.settings.eval_split}"

    @property
    def data_folder(self) -> Path:
        return self.main.root if self.main.root.is_dir() else self.main.root.parent

    def data_file(self, name: str) -> Path:
        """As the original does, this looks in the data's folder too."""
        given = Path(name).expanduser()
        return self.data_folder / name if not given.exists() and (self.data_folder / name).exists() else given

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
        return {_EVAL_LOGS: logs}
