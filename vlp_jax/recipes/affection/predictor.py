"""An affection model, applied to a caller's idioms."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.coverage import require_readable
from vlp_jax.data.formats.fields import FormatError
from vlp_jax.data.idioms.idiom import CLASSES, Context, Idiom, tokenised, use_arrays
from vlp_jax.data.idioms.reading import checked_idiom, located, read_uses, tidy
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.errors import UserError, some
from vlp_jax.inference.predictor import Predictor, listed, power_of_two
from vlp_jax.recipes.affection.evaluation import predicted
from vlp_jax.recipes.affection.model import Affection
from vlp_jax.recipes.affection.report import composed, drawn
from vlp_jax.recipes.affection.tasks import AffectionTask, Examples, SelectedUses, node_needs
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.folder import Model

_PER_PACK, _SHORTEST_ROW, _FEWEST_PLACES = 16, 16, 4


@dataclasses.dataclass(frozen=True)
class Feeling:
    idiom: str
    context: str | None  # None if the model did not read one
    probabilities: dict[str, dict[str, float]]  # by head and class, the likeliest first
    candidates: dict[str, float]  # of a latent variant: the training idioms that would best fill the masked place
    pieces: tuple[str, ...]
    merges: tuple[int, ...] | None  # of a tree reader: at each level, the place of the first of the two that it joins

    @property
    def labels(self) -> dict[str, str]:
        """The likeliest class of each head."""
        return {head: next(iter(classes)) for head, classes in self.probabilities.items()}

    @property
    def tree(self) -> str | None:
        """A drawing of the merges."""
        return None if self.merges is None else drawn(composed(self.pieces, self.merges))


class _BucketedIdioms(AffectionTask):
    """Lengths and counts are powers of two, so that most calls compile nothing."""

    @functools.cached_property
    def shape(self) -> PackShape:
        count, lengths = 1 if len(self) == 1 else self.per_pack, self.examples.lengths(self.items)
        places = power_of_two(max(_FEWEST_PLACES, int(self.examples.width_N[self.items].max())))
        longest = {view: power_of_two(max(_SHORTEST_ROW, int(length_N.max()))) for view, length_N in lengths.items()}
        rows = {view: Rows(max(1, count // 2), length) for view, length in longest.items()}
        nodes = node_needs(self.examples.config, np.full(max(1, count // 2), places), places)
        return PackShape(count, rows, {name: int(n.sum()) for name, n in nodes.items()}, longest | {"idiom": places})


class IdiomModel(Predictor):
    """An affection model of the project calo or slide."""

    kind = AFFECTION

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        assert model.card.word_pieces
        self._tokenizer, self._module = model.card.word_pieces, Affection(self._config, dtype=activation_dtype("auto"))
        self.project: str = self._config.project
        self.variant: str = self._config.variant.name
        self.reads_context: bool = self._config.reads_context

    def predict(self, idioms: Iterable[str], contexts: Iterable[str | None] | None = None) -> list[Feeling]:
        """A context spells its idiom out, or has #idiom# in its place."""
        idioms = listed(idioms, str, "idiom", "a string")
        contexts = [None] * len(idioms) if contexts is None else listed(contexts, str | None, "context", "a string")
        if len(idioms) != len(contexts):
            raise UserError(f"There are {len(idioms)} idioms and {len(contexts)} contexts. Give as many of each.")
        uses = []
        for number, (idiom, context) in enumerate(zip(idioms, contexts, strict=True), 1):
            place = f"Idiom {number}"
            try:
                name, text = checked_idiom(idiom), tidy(context)
                uses.append((name, located(name, text, place) if self.reads_context else Context(text, "", name, "")))
            except FormatError as error:
                raise UserError(f"{place}: {error}") from error
        return self.of_uses(uses)

    def of_uses(self, uses: Sequence[tuple[str, Context]]) -> list[Feeling]:
        """Of idioms' names, each with where it stands."""
        if not uses:
            return []
        arrays = use_arrays(tokenised(enumerate(context for _, context in uses), self._tokenizer))
        selection = SelectedUses([Idiom(name, -1, {}) for name, _ in uses], arrays, np.arange(len(uses)))
        examples = Examples(selection, self._config, self._tokenizer)
        spans = [examples.span(number).tolist() for number in range(len(uses))]
        require_readable(self._tokenizer, [context.span for _, context in uses], spans, self._name)
        self._warn(uses)
        sizes = np.array([power_of_two(max(_FEWEST_PLACES, width)) for width in examples.width_N.tolist()])
        found: dict[int, dict[str, Any]] = {}
        for size in np.unique(sizes):  # So that one long idiom does not slow the others.
            task = _BucketedIdioms(examples, np.flatnonzero(sizes == size), _PER_PACK)
            found |= predicted(self._runner, self._module, task)
        return [self._feeling(*use, examples.span(number), found[number]) for number, use in enumerate(uses)]

    def _warn(self, uses: Sequence[tuple[str, Context]]) -> None:
        if self.reads_context and (bare := [name[:40] for name, context in uses if not context.key]):
            log.warning(f"{self._name} was trained on idioms in their passages, and {some(bare, 3)} came without one.")
        elif not self.reads_context and any(context.key for _, context in uses):
            log.warning(f"{self._name} was trained on idioms alone, so it does not read their contexts.")

    def _feeling(self, name: str, context: Context, span: np.ndarray, found: dict[str, Any]) -> Feeling:
        config, probabilities = self._config, {}
        for head in config.heads:
            logits_C, classes = found["logits"][head.name].astype(float), CLASSES[config.project][head.name]
            chances_C = np.exp(logits_C - np.logaddexp.reduce(logits_C))
            probabilities[head.name] = {classes[c].english: float(chances_C[c]) for c in np.argsort(-chances_C)}
        guessed = zip(found.get("candidates", ()), found.get("chances", ()), strict=True)
        names = config.candidate_texts or [f"idiom {number}" for number in config.candidates]
        return Feeling(
            name,
            "".join(context[1:]) if context.key and self.reads_context else None,
            probabilities,
            {names[place]: float(chance) for place, chance in guessed},
            tuple(self._tokenizer.vocab[piece] for piece in span),
            None if found["merges"] is None else tuple(found["merges"][: len(span) - 1].tolist()),
        )


_BATCH = 1024


def idiom_rows(model: IdiomModel, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    paths = [Path(name).expanduser() for name in (*args.sources, *filter(None, [args.texts]))]
    if not args.text and not paths:
        raise UserError(f'{args.model} reads idioms. Give --text "see red", or a file of them.')
    texts = args.text * len(args.context) if len(args.text) == 1 and args.context else args.text
    if args.context and len(args.context) != len(texts):
        raise UserError(f"There are {len(texts)} of --text and {len(args.context)} of --context. Give one for each.")
    uses = iter([use for path in paths for use in read_uses(path, args.encoding, model.reads_context)])
    yield from map(_row, model.predict(texts, args.context or None))
    while batch := list(itertools.islice(uses, _BATCH)):
        yield from map(_row, model.of_uses(batch))


def _row(feeling: Feeling) -> dict[str, Any]:
    return dataclasses.asdict(feeling) | {"tree": feeling.tree}
