"""CLIP or SigLIP in use: vectors, zero-shot classification, and an index of photos, videos or a data set."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from PIL import Image

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.backbones.clip.inputs import fit_picture, token_rows
from vlp_jax.backbones.clip.model import Clip as ClipNetwork
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.console import log
from vlp_jax.data.formats.embedded import File
from vlp_jax.errors import UserError
from vlp_jax.export.portable import Input, PictureFit, SentenceModule, Tower, Towers
from vlp_jax.export.sentence_folder import NORMALISE, clip_text_feature
from vlp_jax.inference.clips import Clip
from vlp_jax.inference.photos import FORMS, Photo, checked_photos, decoded, unreadable
from vlp_jax.inference.pictures import PictureSetSource, names_picture_set
from vlp_jax.inference.predictor import SPLIT, Request, ResultRow, checked_list
from vlp_jax.inference.sources import (
    Encoded,
    Encoding,
    FolderSource,
    IndexRequest,
    Part,
    Source,
)
from vlp_jax.inference.video import PLOT, WINDOW, VideoModel
from vlp_jax.iterators import batched, load_ahead, map_arrays
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.nn.layers import unit_length
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.replicas import warm_up_counts
from vlp_jax.precision import activation_dtype, wants_int8
from vlp_jax.recipes.clip.media import MEDIA, NamedMedia, is_clip
from vlp_jax.weights.folder import Model

_Key = TypeVar("_Key")

# A frame every two seconds. Each costs as much as a photo, and a shot of ordinary video lasts for some seconds.
_FRAMES, _SECONDS = 4, 8.0


class ClipModel(VideoModel):
    """A CLIP or SigLIP. It reads photos as `transformers` does, and a clip as the mean of its frames' features."""

    families = (CLIP, SIGLIP)
    title = "a CLIP or SigLIP"
    flags = (SPLIT, *VideoModel.flags)
    media = MEDIA

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._encoder = ClipEncoder(self.config, model.weights, activation_dtype("auto"), int8=wants_int8())
        self.width = self.config.embed_width
        self.frames = _FRAMES
        self.frame_size = self.config.image_size
        self.seconds = _SECONDS
        self.scale = self._encoder.scale
        self.bias = self._encoder.bias
        self._texts_at_once = self._encoder.texts_at_once
        self._pooling = jax.tree_util.Partial(_mean_direction)

    # Vectors.

    def embed_images(self, images: Iterable[Photo]) -> np.ndarray:
        """Return a float32 unit vector for each photo."""
        images = checked_photos(images)
        vectors = []
        for number, vector_D in self._stream_pictures(range(len(images)), images.__getitem__):
            if isinstance(vector_D, str):
                raise unreadable(images[number], vector_D)
            vectors.append(vector_D)
        return self._stacked(vectors)

    def embed_media(self, media: Iterable[Photo | Clip], /) -> np.ndarray:
        """Return a float32 unit vector for each photo or clip. An array of four axes is a clip's frames."""
        if isinstance(media, np.ndarray) and media.ndim == 5:
            media = list(media)
        items = checked_list(media, Photo | Clip, "image", FORMS)
        is_clip_N = np.array([is_clip(item) for item in items], bool)
        vectors_ND = np.zeros((len(items), self.width), np.float32)
        vectors_ND[~is_clip_N] = self.embed_images(items[number] for number in np.flatnonzero(~is_clip_N))
        vectors_ND[is_clip_N] = self.embed_clips(items[number] for number in np.flatnonzero(is_clip_N))
        return vectors_ND

    def _text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        return unit_vectors(self._encoder.texts(token_rows(self._tokenizer(), texts, self.config)))

    def _warm_up_images(self) -> None:
        for count in warm_up_counts(self._encoder.pictures_at_once):  # A clip's frames take the same programs.
            self.embed_images([Image.new("RGB", (1, 1))] * count)

    def _frame_features(self, frames_BTHWC: np.ndarray) -> np.ndarray:
        features_ND = self._encoder.pictures(frames_BTHWC.reshape(-1, *frames_BTHWC.shape[2:]))
        return features_ND.reshape(*frames_BTHWC.shape[:2], -1)

    def _stream_frames(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._encoder.stream_pictures(frames)

    def _stream_clips(self, clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        features = self._stream_frames(itertools.chain.from_iterable(clips))
        return (unit_vectors(np.mean(features_TD, axis=0)) for features_TD in batched(features, self.frames))

    def _stream_pictures(
        self, keys: Sequence[_Key], picture: Callable[[_Key], Photo]
    ) -> Iterator[tuple[_Key, np.ndarray | str]]:
        """Yield each key with its picture's vector, or with the reason why that cannot be read.

        Threads decode and resize the pictures ahead of the network. The vectors come in order.
        """
        pixels = load_ahead(lambda key: _pixels_or_reason(picture(key), self.config), keys)
        keyed = zip(keys, pixels, strict=True)
        return map_arrays(lambda readable: map(unit_vectors, self._encoder.stream_pictures(readable)), keyed)

    # Indexing.

    def open_source(self, request: IndexRequest) -> Source:
        if not names_picture_set(request.source):
            return super().open_source(request)
        self._tokenizer()
        return PictureSetSource(self, self._encode_pictures, request.source, request.splits)

    def encode_files(self, folder: FolderSource, parts: Sequence[Part]) -> Iterator[Encoded]:
        photos = [part for part in parts if not folder.is_video(part.number)]
        yield from self._encode_pictures(photos, folder.file)
        yield from super().encode_files(folder, [part for part in parts if folder.is_video(part.number)])

    def _encode_pictures(self, parts: Sequence[Part], file: Callable[[int], File]) -> Iterator[Encoded]:
        for part, vector_D in self._stream_pictures(parts, lambda part: file(part.number)):
            yield part, vector_D if isinstance(vector_D, str) else Encoding(vector_D)

    # Exporting.

    def towers(self) -> Towers:
        module, fit = ClipNetwork(self.config), PictureFit.of(self.config)

        def text_vector(params: Params, ids_L: jax.Array) -> jax.Array:
            model = module.bind(variables(params))
            return unit_length(model.text(model.text_input(ids_L[None])).states)[0]

        def image_vector(params: Params, pixels_HWC: jax.Array) -> jax.Array:
            model = module.bind(variables(params))
            return unit_length(model.image(model.picture_input(pixels_HWC[None])).states)[0]

        text = Tower(text_vector, self.model.weights, {"input_ids": Input((self.config.positions,), np.int64)})
        return Towers(text, Tower(image_vector, self.model.weights, fit.as_input()), fit)

    def sentence_modules(self) -> list[SentenceModule]:
        return [*clip_text_feature(self.config, self.model.weights), NORMALISE]

    # The command.

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield each photo's texts, the best first, and then the scores of each window of each video."""
        texts = request.sentences()
        if not request.inputs or not texts:
            raise UserError(
                f"{self.name} scores photos and videos against sentences. "
                'Give a photo, and its possible classes, as in --text "a dog" --text "a cat".'
            )
        inputs = NamedMedia(request)
        if not inputs.videos and (request[WINDOW] is not None or request[PLOT]):
            raise UserError("--window and --plot are for videos, and none is given. Leave them out.")
        self._check_video_flags(request, len(inputs.videos), len(texts))
        text_ND = self.embed_texts(texts)
        done = readable = request.progress.begin(inputs.keys())
        for number, vector_D in self._stream_pictures(range(done, len(inputs.photos)), inputs.file):
            name = inputs.photos[number][0]
            if not isinstance(vector_D, str):
                readable += 1
                yield from _class_rows(name, texts, self._scores(vector_D[None], text_ND)[0])
                request.progress.reach(number + 1)
            elif name in request.inputs:
                raise unreadable(name, vector_D)
            else:  # One bad file does not stop a folder.
                log.warning(f"{name} is left out: {vector_D}.")
        readable += yield from self._video_rows(
            request, inputs.videos, texts, text_ND, first=len(inputs.photos), done=done
        )
        if not readable:
            count = len(inputs.photos) + len(inputs.videos)
            raise UserError(f"None of the {count} pictures or videos can be read. Give files such as JPEGs or MP4s.")

    def format_row(self, row: ResultRow) -> list[list[str]]:
        if "video" in row:
            return super().format_row(row)
        return [[row["image_id"], f"{row['score']:.4f}", f"{row['probability']:.4f}", row["text"]]]

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        return super().table_rows(row) if "video" in row else [row]


def read_pixels(image: Photo, config: ClipConfig) -> np.ndarray:
    """Return a caller's photo as uint8 at the model's size, and refuse one that cannot be read."""
    pixels_HWC = _pixels_or_reason(image, config)
    if isinstance(pixels_HWC, str):
        raise unreadable(image, pixels_HWC)
    return pixels_HWC


def _pixels_or_reason(photo: Photo, config: ClipConfig) -> np.ndarray | str:
    image = decoded(photo)
    return image if isinstance(image, str) else fit_picture(image, config)


def _class_rows(name: str, texts: Sequence[str], score_N: np.ndarray) -> Iterator[ResultRow]:
    """Yield a photo's texts in order of their scores, each with its softmax probability among them."""
    weight_N = np.exp(score_N.astype(np.float64) - score_N.max())
    probability_N = weight_N / weight_N.sum()
    for number in np.argsort(-score_N, kind="stable"):
        score, probability = float(score_N[number]), float(probability_N[number])
        yield {"image_id": name, "text": texts[number], "score": score, "probability": probability}


def _mean_direction(features_BTD: jax.Array) -> jax.Array:
    return unit_length(features_BTD.mean(1))
