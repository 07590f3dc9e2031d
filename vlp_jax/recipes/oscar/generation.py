"""Writing captions with Oscar from packs of `ContextView`, and scoring and saving those of a whole split.

Tags and regions never see the caption, so they are encoded once. An image's row of the cache has their C slots, and
after them the caption slots of its K *lanes*, which are its beams or its samples. N counts images.

A line of `predictions/SPLIT.tsv` has an image's key and a JSON list of `caption` and `conf`. The two COCO files hold
only the images that have references, and give COCO's tools the words that were scored here.
"""

import dataclasses
import json
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vlp_jax import files
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.spacing import close_up_chinese
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.decoding import cache as caches
from vlp_jax.decoding.cache import store_kernels_transposed
from vlp_jax.decoding.decoder import Decoded, Decoder, Prefixes, Shaping, Symbols
from vlp_jax.decoding.strategies import beam_search, choose_at_random, choose_greedily, draw_sequences
from vlp_jax.metrics.captions import caption_scores
from vlp_jax.metrics.words import scored_words
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.recipe import PredictionTable, Row, Runner

# The original takes the spaces out of these.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " do not", " 's", " 've", " 're")


class Written(NamedTuple):
    """A caption that the model wrote."""

    text: str  # as people read it
    confidence: float
    scored: str  # as the tokeniser joins its pieces, which is what the metrics and the reward read


Captions = list[Written]  # an image's, the best first


@dataclasses.dataclass(frozen=True)
class CaptionGenerator:
    """A captioning model as a decoder of text. Methods that take a `key` run with dropout if it is given."""

    model: Oscar
    tokenizer: TextTokenizer
    length: int  # G, the slots of a caption

    @property
    def symbols(self) -> Symbols:
        start, end, pad = self.tokenizer.cls_id, self.tokenizer.sep_id, self.tokenizer.pad_id
        return Symbols(start, end, pad, (pad,) if self.model.config.head == "2020" else ())

    def search(self, settings: CaptionDecodingSettings, params: Params, pack: Pack) -> Decoded:
        """Return each image's best captions, by greedy decoding or by beam search. A rescorer only orders them."""
        config = self.model.config
        decoder = config.guidance.steering(self.decoder(params, pack, settings.num_beams), pack)
        shaping = Shaping(settings.repetition_penalty)
        if settings.num_beams == 1:
            return draw_sequences(decoder, choose_greedily, shaping).closed(self.symbols)
        if not config.rescores:
            return beam_search(decoder, shaping, settings.length_penalty, settings.num_keep_best)
        ids_NKG, score_NK = beam_search(decoder, shaping, settings.length_penalty, settings.num_beams)
        cosine_NK = self.model.bind(variables(params)).caption_cosines(pack["joint"], ids_NKG)
        order_NK = jnp.argsort(-(score_NK + config.guidance.rescoring_weight * cosine_NK), axis=1)
        best_NK = order_NK[:, : settings.num_keep_best]
        return Decoded(jnp.take_along_axis(ids_NKG, best_NK[:, :, None], 1), jnp.take_along_axis(score_NK, best_NK, 1))

    def sample(self, shaping: Shaping, count: int, params: Params, pack: Pack) -> Decoded:
        """Draw `count` captions for each image, with the random key whose data is in `pack["seeds"]`."""
        key_N = jax.random.wrap_key_data(pack["seeds"], impl="threefry2x32")
        return draw_sequences(self.decoder(params, pack, count), choose_at_random(key_N), shaping).closed(self.symbols)

    def decoder(self, params: Params, pack: Pack, lanes: int, key: jax.Array | None = None) -> Decoder:
        """Encode a pack's tags and regions, and return the decoder that writes `lanes` captions for each image."""
        cache, context_NC = self._context(params, pack, self.length * lanes, key)
        weights = store_kernels_transposed(params)

        def step(cache: Any, prefixes: Prefixes) -> tuple[jax.Array, Any]:
            """Encode each lane's last token, and a [MASK] at the next position, whose slot the next step reuses."""
            position = prefixes.length
            cache = caches.writing_at(cache, context_NC.shape[1] + (position - 1) * lanes)
            position_Q = jnp.repeat(jnp.stack([position - 1, position]), lanes)
            history_NQS = jnp.concatenate([prefixes.visible(position - 1), prefixes.visible(position)], 1)
            step_key = _folded(key, position)
            return self._logits(weights(), cache, prefixes.last_NK, position_Q, context_NC, history_NQS, step_key)

        return Decoder(step, cache, pack["real"], lanes, self.length, self.symbols)

    def all_logits(self, params: Params, pack: Pack, ids_NKG: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Return, as [N, K, G - 1, V] and in one pass, what the decoder's steps give along these sequences."""
        images, lanes, _ = ids_NKG.shape
        steps = self.length - 1
        cache, context_NC = self._context(params, pack, 2 * lanes * steps, key)
        is_mask_Q, lane_Q, position_Q = jnp.indices((2, lanes, steps)).reshape(3, -1)
        position_Q += is_mask_Q
        earlier_QQ = (lane_Q[:, None] == lane_Q) & (position_Q[:, None] > position_Q) & (is_mask_Q == 0)
        history_NQQ = jnp.tile(earlier_QQ | jnp.eye(len(lane_Q), dtype=bool), (images, 1, 1))
        words_NW = ids_NKG[:, :, :-1].reshape(images, -1)
        logits_NWV, _ = self._logits(params, cache, words_NW, position_Q, context_NC, history_NQQ, _folded(key, 1))
        return logits_NWV.reshape(images, lanes, steps, -1)

    def written(self, ids: Sequence[int], confidence: float) -> Written:
        """Return a decoded sequence as a caption, which is a proper sentence if the model has learnt a spelling."""
        text, spelling = self.text(ids), self.tokenizer.spelling
        is_cut = self.tokenizer.sep_id not in ids[: self.length - 1]
        return Written(spelling.sentence(text, cut=is_cut) if spelling else text, confidence, text)

    def text(self, ids: Iterable[int]) -> str:
        """Join a caption's pieces with the spacing that the model has learnt, or else as the original does."""
        vocab, specials = self.tokenizer.vocab, self.tokenizer.special_ids
        written = [number for number in ids if number < len(vocab) and number not in specials]
        if self.tokenizer.spacing is not None or not isinstance(self.tokenizer, WordPiece):
            return self.tokenizer.decode(written)
        text = " ".join(vocab[number] for number in written).replace(" ##", "").strip()
        for apart in _JOINED:
            text = text.replace(apart, " don't" if apart == " do not" else apart.strip())
        return unicodedata.normalize("NFC", close_up_chinese(text))

    def _context(self, params: Params, pack: Pack, room: int, key: jax.Array | None) -> tuple[Any, jax.Array]:
        """Return the cache of the tags and regions, with `room` more slots, and which of the C slots are real."""
        stream = pack["joint"]
        _, state = self._apply(variables(params), "caption_states", _folded(key, 0), stream, None)
        real_NC = jnp.concatenate([pack["has_tokens"][:, 1:], pack["has_regions"]], 1)
        slot_NC = stream["first"][:, None] + real_NC.cumsum(1)
        return caches.unpack_rows(state["cache"], slot_NC, room), real_NC

    def _logits(
        self,
        params: Params,
        cache: Any,
        words_NW: jax.Array,
        position_Q: jax.Array,
        context_NC: jax.Array,
        history_NQS: jax.Array,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """Return the logits and the new cache. An image's Q queries are W words, then W [MASK]s that the head reads."""
        images, words = words_NW.shape
        ids_NQ = jnp.concatenate([words_NW, jnp.full_like(words_NW, self.tokenizer.mask_id)], 1)
        visible_NQS = jnp.concatenate([context_NC[:, None].repeat(2 * words, 1), history_NQS], 2)
        read_M = jnp.arange(ids_NQ.size).reshape(ids_NQ.shape)[:, words:].ravel()
        inputs = (ids_NQ.ravel(), jnp.tile(position_Q, images), visible_NQS, read_M)
        logits_MV, state = self._apply(variables(params) | {"cache": cache}, "cached_logits", key, *inputs)
        return logits_MV.reshape(images, words, -1), state["cache"]

    def _apply(self, collections: dict[str, Any], method: str, key: jax.Array | None, *inputs: Any) -> Any:
        rngs = {} if key is None else {"dropout": key}
        return self.model.apply(collections, *inputs, method=method, rngs=rngs, mutable="cache")


def _folded(key: jax.Array | None, number: jax.Array | int) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, number)


def captions_by_image(
    runner: Runner, name: str, decode: Callable[[Params, Pack], Decoded], task: PairTask, generator: CaptionGenerator
) -> Iterator[tuple[int, Captions]]:
    """Decode a task's images, and yield each one's number and captions, in no particular order."""
    for plan, decoded in runner.map(name, decode, task):
        rows = zip(plan.drawn["image"].tolist(), decoded.ids_NKG.tolist(), decoded.score_NK.tolist(), strict=False)
        for image, ids_KG, score_K in rows:
            beams = zip(ids_KG, score_K, strict=True)
            captions = [generator.written(ids, math.exp(score)) for ids, score in beams if score > -math.inf]
            yield image, captions or [Written("", 0.0, "")]


def score_captions(runner: Runner, data: Selection, captions: list[Captions]) -> dict[str, float]:
    """Save the captions of a split's images, and return the metrics of those that have a reference."""
    names = data.pairs.image_names()
    references = references_of(data.pairs)

    def row(image: int) -> Row:
        text, confidence, _ = captions[image][0]
        shown = {"image": names[image], "caption": text, "confidence": confidence, "references": references[image]}
        scored = _coco_caption(captions[image][0])
        return shown if scored == text else shown | {"scored": scored}

    runner.offer(PredictionTable(f"{data.prefix}captions", len(names), row))
    images = [image for image, texts in enumerate(references) if texts]
    candidates = [captions[image][0].scored for image in images]
    targets = [references[image] for image in images]
    stem = data.prefix + data.split
    runner.keep(f"{stem}.tsv", "".join(_tsv_line(*image) for image in zip(names, captions, strict=True)))
    results = [{"image_id": names[image], "caption": _coco_caption(captions[image][0])} for image in images]
    runner.keep(f"{stem}_coco_format.json", json.dumps(results))
    runner.keep(f"{stem}_references.json", _coco_annotations([names[image] for image in images], targets))
    return caption_scores(candidates, targets)


def references_of(pairs: Pairs) -> list[list[str]]:
    """Return each image's captions, without the empty ones."""
    references: list[list[str]] = [[] for _ in pairs.region_counts]
    for (_, text), image, length in zip(pairs.captions(), pairs.caption_images, pairs.caption_lengths, strict=True):
        if length:
            references[image].append(text)
    return references


def _tsv_line(name: str, captions: Captions) -> str:
    """Return an image's line in the original's file of predictions."""
    key = files.cell_text(" ".join(name.splitlines()).expandtabs(1))
    cell = json.dumps([{"caption": text, "conf": confidence} for text, confidence, _ in captions])
    return f"{key}\t{cell}\n"


def _coco_caption(caption: Written) -> str:
    """Return the caption as people read it, unless that has other words than were scored, as a cut one may."""
    return caption.text if scored_words(caption.text) == scored_words(caption.scored) else caption.scored


def _coco_annotations(names: Sequence[str], references: Sequence[Sequence[str]]) -> str:
    """Return the images' references as the JSON that COCO's scoring tools read."""
    pairs = [(name, text) for name, texts in zip(names, references, strict=True) for text in texts]
    annotations = [{"image_id": name, "caption": text, "id": number} for number, (name, text) in enumerate(pairs)]
    images = [{"id": name} for name in names]
    return json.dumps({"annotations": annotations, "images": images, "type": "captions", "info": {}, "licenses": []})
