"""The trunks that read word pieces and regions: what they share, the base of the cross-encoders, and plain BERT.

Shapes: N examples, T a stream's slots, L an example's tokens or regions, D the width.
"""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import Bert, BertWithHead
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus, open_corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts
from vlp_jax.data.packing import Pack
from vlp_jax.data.regions import NO_REGIONS, Regions
from vlp_jax.data.streams import Task
from vlp_jax.errors import UserError
from vlp_jax.heads.targets import SplitListing
from vlp_jax.heads.tasks import PicturesAlone
from vlp_jax.heads.trunk import Arrays, Trunk
from vlp_jax.inference.batching import InMemoryPairs, bucketed_shape
from vlp_jax.inference.predictor import Request, ResultRow
from vlp_jax.inference.regions import Picture, RegionTextPredictor
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.parameters import Params
from vlp_jax.regiontext.cross import region_slots, token_slots
from vlp_jax.regiontext.packs import BOTH, Selection, View
from vlp_jax.regiontext.recipe import region_text_rule
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.recipe import ParameterRule, Training, bound
from vlp_jax.train.starting import word_pieces_of
from vlp_jax.weights.folder import Model, ModelCard, Tokenizer


class RegionReader(RegionTextPredictor):
    """A predictor's way of checking and reading inputs, without its network."""

    def __init__(self, trunk: Trunk) -> None:
        self.config = trunk.config
        features = trunk.card.features if trunk.reads_pictures else NO_REGIONS
        super().__init__(trunk.name, Model(dataclasses.replace(trunk.card, features=features, heads_assumed=False), {}))

    def check_corpus(self, corpus: Corpus) -> None:
        self._check_corpus(corpus)

    def check_split(self, pairs: Pairs, place: str) -> None:
        self._check_split(pairs, place)

    def word_pieces(self, texts: Iterable[str]) -> Sequence[Sequence[int]]:
        return self._word_pieces(texts)

    def regions(self, images: Iterable[Picture]) -> Sequence[Regions]:
        return self._fitted_regions(images)

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        raise NotImplementedError("A reader has no network.")


class RegionTrunk(Trunk):
    """A trunk whose packs are those of `regiontext`. A subclass also sets `view` and `positions`."""

    reader_type: ClassVar[type[RegionReader]] = RegionReader
    view: View  # It is `padded`, so that each example's states can be gathered into a row.
    positions: int  # that a text may take, with its marks

    @classmethod
    def tokenizer_of(cls, name: str, card: ModelCard, named: str) -> Tokenizer:
        return word_pieces_of(name, card, named)

    def open(self, path: str, held_out: float) -> Corpus:
        corpus = open_corpus(path, held_out)
        if self.reads_pictures:
            self._reader.check_corpus(corpus)
        return corpus

    def check_split(self, data: Corpus, split: str, *, training: bool) -> None:
        place = f"{split} of {data.root}"
        if self.reads_pictures:
            self._reader.check_split(self._pairs(data, split), place)
        if self.reads_text:
            purpose = TextPurpose.TRAINING if training else TextPurpose.SCORING
            require_coverage(self._reader.tokenizer, sampled_texts(data, split), place, _vocabulary_remedy, purpose)

    def split(self, data: Corpus, split: str, examples_per_pack: int) -> tuple[Task, SplitListing]:
        pairs = self._pairs(data, split)
        task = self._task(pairs)
        if len(task):
            share_shape([task], [1], examples_per_pack)
        labels = pairs.labels() if data.has_labels else None
        return task, SplitListing(pairs.image_names(), pairs.caption_images, pairs.captions(), labels)

    def task_of(self, texts: Iterable[str], images: Iterable[Picture]) -> Task:
        pieces = self._reader.word_pieces(texts) if self.reads_text else []
        regions = self._reader.regions(images) if self.reads_pictures else []
        pair_up = InMemoryPairs.broadcast if self.inputs == "both" else InMemoryPairs
        task = self._task(pair_up(pieces, regions))
        if len(task):
            task.shape = bucketed_shape(task)
        return task

    def _pairs(self, data: Corpus, split: str) -> Pairs:
        return data.pairs(split, self._reader.tokenizer, self.config.max_regions if self.reads_pictures else 1)

    def _task(self, pairs: Pairs) -> PairTask:
        if not self.reads_text:
            pairs = PicturesAlone(pairs)
        longest = self.positions - 2  # [CLS] and [SEP] take two.
        if cut := int((pairs.caption_lengths > longest).sum()):
            log.warning(f"{self.name} reads the first {longest} word pieces of a text, so {cut:,} are cut.")
        return PairTask(Selection(pairs, self._reader.tokenizer, longest, cut_captions=True), self.view)

    @functools.cached_property
    def _reader(self) -> RegionReader:
        return self.reader_type(self)


class JointTrunk(RegionTrunk):
    """A cross-encoder, whose `network` has a BERT as its `trunk`. With pictures alone, its text is [CLS] [SEP]."""

    unused: ClassVar[tuple[str, ...]] = ()  # The path prefixes of parameters that are never trained.

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        self._sizes = getattr(self.config, "trunk", self.config)
        self.view = View(joint=BOTH if self.reads_pictures else ("text",), padded=True)
        self.positions = self._sizes.positions
        self.parts = ("trunk/",) if self.reads_pictures else ("trunk/embeddings/", "trunk/encoder/", "trunk/pooler/")
        names = ["pooled"]
        if self.reads_text:
            names += ["text", "tokens"]
        if self.reads_pictures:
            names += ["image", "regions"]
        self.widths = dict.fromkeys(names, self._sizes.width)

    @abc.abstractmethod
    def states(self, bert: Any, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        """Return the bound trunk's last states on a `joint` stream: at the slots `read_M`, or else at all."""

    def parameter_rule(self, path: str) -> ParameterRule:
        return region_text_rule(path, self._sizes.layers, self.unused)

    def encode(self, params: Params, pack: Pack, training: Training | None, wanted: Collection[str]) -> Arrays:
        bert, stream = self.bound_trunk(params, training), pack["joint"]
        read_M = stream["first"] if set(wanted) <= {"pooled"} else None
        states_TD = self.states(bert, stream, read_M)
        if read_M is not None:
            return {"pooled": bert.pool(states_TD)}
        features = {"pooled": bert.pool(states_TD[stream["first"]])}
        if self.reads_text:
            features |= token_features(pack, states_TD)
            features["text"] = _mean(features["tokens"], features["token_mask"])
        if self.reads_pictures:
            features |= region_features(pack, states_TD)
            features["image"] = _mean(features["regions"], features["region_mask"])
        return features

    def bound_trunk(self, params: Params, training: Training | None) -> Bert:
        """Return the network's `trunk`, bound to its parameters."""
        return bound(self.network, params, training).trunk


class BertTrunk(JointTrunk):
    """A plain BERT or one of its relatives, which reads text alone."""

    families = (BERT,)

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        if inputs != "text":
            raise UserError(
                f'{name} reads only text. Give the head inputs = "text", or start from a model that reads pictures.'
            )
        super().__init__(name, card, inputs, dropout, dtype)
        self.network = BertWithHead(self.config)
        self._bert = Bert(self.config, dropout, dtype)  # The network of a file has neither dropout nor a type.

    def bound_trunk(self, params: Params, training: Training | None) -> Bert:
        return bound(self._bert, {path.removeprefix("trunk/"): value for path, value in params.items()}, training)

    def states(self, bert: Bert, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        return bert(stream["ids"], stream["positions"], stream["segments"], read_M)


def token_features(pack: Pack, states_TD: jax.Array) -> Arrays:
    """Gather each example's tokens into a row, from the states of the stream that has them."""
    return {"tokens": states_TD[token_slots(pack)], "token_mask": pack["has_tokens"]}


def region_features(pack: Pack, states_TD: jax.Array) -> Arrays:
    """Gather each example's regions into a row, from the states of the stream that has them."""
    return {"regions": states_TD[region_slots(pack)], "region_mask": pack["has_regions"]}


def _mean(states_NLD: jax.Array, real_NL: jax.Array) -> jax.Array:
    sum_ND = jnp.sum(states_NLD.astype(jnp.float32), axis=1, where=real_NL[:, :, None])
    return sum_ND / jnp.maximum(1, real_NL.sum(1, keepdims=True))


def _vocabulary_remedy(encoder: str) -> str:
    return f"Set config.init to a model that was trained from {encoder or 'scratch on such text'}."
