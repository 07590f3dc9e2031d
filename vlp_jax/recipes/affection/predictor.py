"""An affection model in use: the feelings that a caller's idioms convey."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.coverage import require_readable
from vlp_jax.data.formats.fields import FormatError
from vlp_jax.data.idioms.idiom import CLASSES, Context, Idiom, tokenised, use_arrays
from vlp_jax.data.idioms.reading import NamedContext, checked_idiom, clean_text, find_context, read_uses
from vlp_jax.data.packing import PackShape, Rows
from vlp_jax.errors import UserError, some
from vlp_jax.inference.batching import Buckets
from vlp_jax.inference.predictor import (
    ENCODING,
    TEXT,
    TEXT_FILE,
    TEXT_FLAGS,
    Flag,
    Inputs,
    Predictor,
    Request,
    ResultRow,
    checked_list,
    require_tokenizer,
)
from vlp_jax.nn.replicas import for_all_devices
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.affection.evaluation import predict_examples
from vlp_jax.recipes.affection.model import Affection
from vlp_jax.recipes.affection.report import build_tree, tree_text
from vlp_jax.recipes.affection.tasks import AffectionTask, IdiomExamples, SelectedUses, node_needs
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.weights.folder import Model

_USES_PER_PACK = 16
_USES_AT_ONCE = 1024  # of a file
_ROW_LENGTHS = Buckets.doubling(16)
_IDIOM_LENGTHS = Buckets.doubling(4)

_CONTEXT = Flag("--context", "a passage that uses each --text", repeated=True)


@dataclasses.dataclass(frozen=True)
class Feeling:
    """What the model makes of one use of an idiom."""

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
        return None if self.merges is None else tree_text(build_tree(self.pieces, self.merges))


class IdiomModel(Predictor):
    """An affection model of the project calo or slide."""

    families = (AFFECTION,)
    title = "an idiom model"
    flags = (*TEXT_FLAGS, _CONTEXT)

    def __init__(self, name: str, model: Model) -> None:
        require_tokenizer(name, model.card)
        super().__init__(name, model)
        assert model.card.word_pieces
        self._tokenizer = model.card.word_pieces
        self._module = Affection(self.config, dtype=activation_dtype("auto"))
        self.project: str = self.config.project
        self.variant: str = self.config.variant.name
        self.reads_context: bool = self.config.reads_context

    def predict(self, idioms: Iterable[str], contexts: Iterable[str | None] | None = None) -> list[Feeling]:
        """Return the feeling of each idiom. A context spells its idiom out, or has #idiom# in its place."""
        return self._feelings(self._uses(idioms, contexts))

    def _uses(self, idioms: Iterable[str], contexts: Iterable[str | None] | None) -> list[NamedContext]:
        idioms = checked_list(idioms, str, "idiom", "a string")
        if contexts is None:
            contexts = [None] * len(idioms)
        contexts = checked_list(contexts, str | None, "context", "a string")
        if len(idioms) != len(contexts):
            raise UserError(f"There are {len(idioms)} idioms and {len(contexts)} contexts. Give as many of each.")
        pairs = enumerate(zip(idioms, contexts, strict=True), 1)
        return [self._use(idiom, context, f"Idiom {number}") for number, (idiom, context) in pairs]

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        for feeling in self._requested_feelings(request):
            yield dataclasses.asdict(feeling) | {"tree": feeling.tree}

    def format_row(self, row: ResultRow) -> Iterator[list[str]]:
        """Yield a line for each head, one for the candidates, and the lines of the tree."""
        distributions = dict(row["probabilities"])
        if row["candidates"]:
            distributions["candidates"] = row["candidates"]
        for head, classes in distributions.items():
            yield [row["idiom"], head, *(f"{name} {probability:.3f}" for name, probability in classes.items())]
        if row["tree"]:
            yield from ([line] for line in row["tree"].split("\n"))

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        """Return one line with the likeliest class of each head, and its probability."""
        cells = {"idiom": row["idiom"], "context": row["context"]}
        for head, classes in row["probabilities"].items():
            cells[head], cells[f"{head}_probability"] = next(iter(classes.items()))
        return [cells]

    def _requested_feelings(self, request: Request) -> Iterator[Feeling]:
        """Yield the feelings of each --text, and then those of the files, which are all read first."""
        idioms, contexts = request[TEXT], request[_CONTEXT]
        files = list(request.inputs)
        if request[TEXT_FILE]:
            files.append(request[TEXT_FILE])
        if not idioms and not files:
            raise UserError(f'{self.name} reads idioms. Give --text "see red", or a file of them.')
        if contexts and len(idioms) == 1:
            idioms = idioms * len(contexts)
        if contexts and len(contexts) != len(idioms):
            raise UserError(f"There are {len(idioms)} of --text and {len(contexts)} of --context. Give one for each.")
        uses: list[NamedContext] = []
        for file in files:
            uses += read_uses(Path(file).expanduser(), request[ENCODING], self.reads_context)
        sources = [Inputs.of(self._uses(idioms, contexts or None)), Inputs.of(uses)]
        for batch in request.batches(sources, for_all_devices(_USES_AT_ONCE)):
            yield from self._feelings(batch)

    def _use(self, idiom: str, context: str | None, place: str) -> NamedContext:
        """Check a caller's idiom, and find it in its context if the model reads that."""
        try:
            name = checked_idiom(idiom)
            text = clean_text(context)
            return name, find_context(name, text, place) if self.reads_context else Context(text, "", name, "")
        except FormatError as error:
            raise UserError(f"{place}: {error}") from error

    def _feelings(self, uses: Sequence[NamedContext]) -> list[Feeling]:
        if not uses:
            return []
        contexts = [context for _, context in uses]
        arrays = use_arrays(tokenised(enumerate(contexts), self._tokenizer))
        selection = SelectedUses([Idiom(name, -1, {}) for name, _ in uses], arrays, np.arange(len(uses)))
        examples = IdiomExamples(selection, self.config, self._tokenizer)
        spans = [examples.span(number).tolist() for number in range(len(uses))]
        require_readable(self._tokenizer, [context.span for context in contexts], spans, self.name)
        self._warn_of_contexts(uses)
        outputs: dict[int, dict[str, Any]] = {}
        for numbers in _IDIOM_LENGTHS.group(examples.width_N):
            outputs |= predict_examples(self.runner, self._module, _BucketedIdioms(examples, numbers, _USES_PER_PACK))
        return [self._feeling(use, spans[number], outputs[number]) for number, use in enumerate(uses)]

    def _warn_of_contexts(self, uses: Sequence[NamedContext]) -> None:
        """Warn if idioms come with a passage or without one, and the model was trained the other way."""
        bare = [name[:40] for name, context in uses if not context.key]
        if self.reads_context and bare:
            log.warning(f"{self.name} was trained on idioms in their passages, and {some(bare, 3)} came without one.")
        elif not self.reads_context and len(bare) < len(uses):
            log.warning(f"{self.name} was trained on idioms alone, so it does not read their contexts.")

    def _feeling(self, use: NamedContext, span: Sequence[int], output: dict[str, Any]) -> Feeling:
        name, context = use
        probabilities = {}
        for head in self.config.heads:
            classes = CLASSES[self.project][head.name]
            logits_C = output["logits"][head.name].astype(float)
            probs_C = np.exp(logits_C - np.logaddexp.reduce(logits_C))
            probabilities[head.name] = {classes[c].english: float(probs_C[c]) for c in np.argsort(-probs_C)}
        names = self.config.candidate_texts or [f"idiom {number}" for number in self.config.candidates]
        candidates = zip(output.get("candidates", ()), output.get("chances", ()), strict=True)
        return Feeling(
            idiom=name,
            context="".join(context[1:]) if context.key and self.reads_context else None,
            probabilities=probabilities,
            candidates={names[candidate]: float(probability) for candidate, probability in candidates},
            pieces=tuple(self._tokenizer.piece_text(piece) or "_" for piece in span),
            merges=None if output["merges"] is None else tuple(output["merges"][: len(span) - 1].tolist()),
        )


class _BucketedIdioms(AffectionTask):
    """A caller's idioms, in packs of few shapes."""

    @functools.cached_property
    def shape(self) -> PackShape:
        count = Buckets(1, largest=self.per_pack).fit(len(self))
        row_count = max(1, count // 2)
        places = _IDIOM_LENGTHS.fit(self.examples.width_N[self.items].max())
        lengths = self.examples.lengths(self.items)
        longest = {view: _ROW_LENGTHS.fit(length_N.max()) for view, length_N in lengths.items()}
        rows = {view: Rows(row_count, length) for view, length in longest.items()}
        needs = node_needs(self.examples.config, np.full(row_count, places), places)
        nodes = {name: int(need_N.sum()) for name, need_N in needs.items()}
        return PackShape(count, rows, nodes, longest | {"idiom": places})
