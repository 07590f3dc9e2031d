"""LightningDOT pre-training, as a recipe for the engine."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.mixing import Source
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.recipes.lightningdot.evaluation import Retrieval, recall_table, validation_figures
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.objectives import make_objective
from vlp_jax.recipes.lightningdot.settings import PretrainSettings
from vlp_jax.recipes.lightningdot.starting import KINDS, starting_model
from vlp_jax.recipes.lightningdot.tasks import PairTask, View, share_shape, view_of
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.train.checkpoints import saved_steps
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Recipe, Role, Runner
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard

# The original exempts names with "bias" or "LayerNorm.weight", and so decays the scales of its other norms.
_UNDECAYED = re.compile(r".*/bias|.*/(embeddings/norm|regions/norm|attention_norm|ffn_norm)/scale|mlm_head/.*/scale")
_UNUSED = re.compile(r".*/pooler/.*|itm_head/.*")


def role_of(path: str, config: TwoTowerConfig) -> Role:
    """Each tower is a stack: embeddings, blocks, and on top the projection and the heads."""
    top = 1 + (config.text if path.startswith(("text/", "mlm_head/")) else config.image).layers
    block = re.search(r"/layer_(\d+)/", path)
    layer = 1 + int(block[1]) if block else 0 if re.search("/embeddings/|/regions/", path) else top
    return Role(not _UNDECAYED.fullmatch(path), layer, top, used=not _UNUSED.fullmatch(path))


class Pretrain(Recipe):
    settings_type = PretrainSettings
    kinds = KINDS
    score = "mean_recall"
    model: TwoTowers

    @classmethod
    def starting_model(cls, settings: PretrainSettings) -> Model:
        return starting_model(settings, _open(settings.data.path))

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        self._settings, self._config = settings, LIGHTNINGDOT.config_of(card)
        if card.tokenizer is None and not settings.tokenizer:
            raise UserError(f"{settings.init} comes without a tokeniser. Name it with --config.tokenizer.")
        self._tokenizer = card.tokenizer or load_tokenizer(settings.tokenizer)
        self._datasets = {name: _open(path) for name, (path, _) in settings.mixture.items()}
        self._shares = {name: shares for name, (_, shares) in settings.mixture.items()}
        for name, dataset in self._datasets.items():
            self._check(dataset, self._shares[name], card)
        if settings.data.path == demo.SHAPES:
            log.info("Data: synthetic drawings of coloured shapes with generated captions, not photographs.")

        self.model = TwoTowers(self._config, settings.model.dropout, activation_dtype(settings.precision))
        names = dict.fromkeys(name for shares in self._shares.values() for name in shares)
        self.objectives = {name: make_objective(self.model, name, settings.same_image_negatives) for name in names}

    def role(self, path: str) -> Role:
        return role_of(path, self._config)

    def splits(self) -> Sequence[str]:
        return list(self._datasets[self._settings.data.name].splits)

    def sources(self) -> Sequence[Source]:
        longest = min(self._settings.data.max_txt_len, self._config.text.positions - 2)
        pairs = {name: self._pairs(name, "train") for name, shares in self._shares.items() if shares}
        for name, of_set in pairs.items():
            if too_long := int((of_set.caption_lengths > longest).sum()):
                log.info(f"{name}: {too_long:,} captions have over {longest} word pieces and are left out of training.")
        sources = []
        for objective in self.objectives:
            shares = {name: shares[objective] for name, shares in self._shares.items() if objective in shares}
            tasks = {name: self._task(pairs[name], self._view(objective), longest, cut=False) for name in shares}
            if empty := [name for name, task in tasks.items() if not len(task)]:
                raise UserError(
                    f"{self._datasets[empty[0]].root} has no training caption of 1 to {longest} word pieces. "
                    "Raise config.data.max_txt_len."
                )
            share_shape(list(tasks.values()), list(shares.values()), self._settings.examples_per_pack)
            sources += [Source(objective, name, tasks[name], share) for name, share in shares.items()]
        return sources

    def evaluator(self, split: str) -> Callable[[Runner], dict[str, float]]:
        """Figures of the data set at `data.path` have plain names, and those of the others its name in front."""
        main, longest = self._settings.data.name, self._config.text.positions - 2
        if split not in self.splits():
            raise UserError(
                f"{self._datasets[main].root} has no split {split!r}. "
                f"Set config.eval_split to one of {', '.join(self.splits())}."
            )
        names = [name for name, dataset in self._datasets.items() if name == main or split in dataset.splits]
        pairs = {name: self._pairs(name, split) for name in names}

        def tasks_for(view: View, names: Sequence[str]) -> dict[str, PairTask]:
            tasks = {name: task for name in names if len(task := self._task(pairs[name], view, longest, cut=True))}
            if tasks:
                share_shape(list(tasks.values()), [1] * len(tasks), self._settings.examples_per_pack)
            return tasks

        captions, images = tasks_for(View(("text",)), names), tasks_for(View(("regions",), per_image=True), names)
        if main not in captions:
            raise UserError(f"The split {split} of {self._datasets[main].root} has no captions. Evaluate another.")
        validation = {
            objective: tasks_for(self._view(objective), [name for name in names if objective in self._shares[name]])
            for objective in self.objectives
        }

        def evaluate(runner: Runner) -> dict[str, float]:
            scores: dict[str, float] = {}
            for name in captions:
                figures = Retrieval(self.model, captions[name], images[name])(runner)
                for objective, tasks in validation.items():
                    if name in tasks:
                        figures |= validation_figures(runner, objective, self.objectives[objective], tasks[name])
                scores |= {key if name == main else f"{name}/{key}": value for key, value in figures.items()}
            return scores

        return evaluate

    def summary(self, scores: Mapping[str, Mapping[str, float]], workdir: Path) -> str:
        if self._settings.data.path == demo.SHAPES:
            advice = (
                "These scores are on synthetic shapes. Next, train on your own photos:\n"
                "  vlp-jax prepare captions.csv --images photos/ --out my-data\n"
                "  python -m vlp_jax.main --config=pretrain:small --config.data.path=my-data"
            )
        elif not saved_steps(workdir):
            advice = "Next, train on from this model: the same command without --mode=eval, in a new --workdir."
        else:
            advice = (
                f"Next, see the curves with `tensorboard --logdir {shlex.quote(str(workdir))}`, or start another run "
                f"from this one with --config.init={shlex.quote(f'{workdir}@best')} and a new --workdir."
            )
        return f"{recall_table(scores)}\n\nAll figures are in {workdir / 'eval.json'}.\n{advice}"

    def _view(self, objective: str) -> View:
        return view_of(objective, fused=self._config.cls_concat != "none")

    def _pairs(self, dataset: str, split: str) -> Pairs:
        return Pairs(
            self._datasets[dataset].split(split),
            self._tokenizer,
            self._settings.data.max_bb or self._config.max_regions,
        )

    def _task(self, pairs: Pairs, view: View, longest: int, cut: bool) -> PairTask:
        return PairTask(pairs, view, self._tokenizer, longest, cut, self._settings.mrm_prob)

    def _check(self, dataset: Dataset, shares: Mapping[str, float], card: ModelCard) -> None:
        features, config = dataset.features, self._config
        if features.width != config.feature_width:
            raise UserError(
                f"{dataset.root} has {features.width}-wide features, but the model reads {config.feature_width}. "
                "Use data that was prepared as the model's training data was."
            )
        if card.features:
            card.features.warn_if_unlike(features, "Prepare all data with one detector.")
        classified = [name for name in shares if self._view(name).class_probs]
        if classified and (features.classes != config.classes or not features.classes):
            raise UserError(
                f"{dataset.root} has probabilities of {features.classes} classes, and the model predicts "
                f"{config.classes}, so {classified[0]} cannot run. Set --config.tasks.{classified[0]}=0."
            )


def _open(path: str) -> Dataset:
    if not path:
        raise UserError("config.data.path is not set. Give --config.data.path=DIR, a folder made by `vlp-jax prepare`.")
    return Dataset(demo.shapes_dataset() if path == demo.SHAPES else Path(path).expanduser())
