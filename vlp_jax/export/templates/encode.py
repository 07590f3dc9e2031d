"""Vectors for texts and pictures. It needs only: pip install onnxruntime tokenizers pillow numpy

    from encode import embed_images, embed_texts
    scores = embed_images(["dog.jpg"]) @ embed_texts(["a dog", "a cat"]).T

vlp_jax wrote this file, which is under the MIT licence. README.md has the terms of the weights.
"""

import functools
import html
import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tokenizers import Tokenizer

FOLDER = Path(__file__).resolve().parent
SETTINGS = json.loads((FOLDER / "encoder.json").read_text(encoding="utf-8"))
PROVIDERS = ["CPUExecutionProvider"]  # With onnxruntime-gpu, put "CUDAExecutionProvider" first.
BATCH = 16


def embed_texts(texts: Iterable[str]) -> np.ndarray:
    """Return a float32 vector for each text. What the model has no positions for is cut off."""
    vectors = []
    for batch in _batches(texts, BATCH):
        if SETTINGS["unescape_html"]:
            batch = [html.unescape(html.unescape(text)) for text in batch]
        encodings = _tokenizer()(batch)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        vectors.append(_run("text", input_ids=ids, attention_mask=mask))
    return _joined(vectors)


def embed_images(images: Iterable[Any]) -> np.ndarray:
    """Return a float32 vector for each picture: a path, a file's bytes, a Pillow image or a uint8 array."""
    if SETTINGS["pictures"] is None:
        raise ValueError("This model reads a detector's regions, and not pictures. Call embed_regions.")
    if SETTINGS["pictures"]["frames"]:
        return embed_clips([image] for batch in _batches(images, 1) for image in batch)
    return _joined([_run("image", pixels=np.stack(list(map(pixels, batch)))) for batch in _batches(images, BATCH)])


def embed_clips(clips: Iterable[Any]) -> np.ndarray:
    """Return a float32 vector for each list of frames, if this is a model of videos. It reads evenly spaced ones."""
    count = (SETTINGS["pictures"] or {}).get("frames")
    if not count:
        raise ValueError("This is no model of videos. Call embed_images on some frames.")
    picks = ([clip[(2 * n + 1) * len(clip) // (2 * count)] for n in range(count)] for clip in clips)
    return _joined([_run("image", pixels=np.stack(list(map(pixels, frames)))[None]) for frames in picks])


def embed_regions(images: Iterable[tuple[Any, Any]]) -> np.ndarray:
    """Return a float32 vector for each image's features and boxes, if the model reads those. Boxes are fractions."""
    if SETTINGS["pictures"]:
        raise ValueError("This model reads pictures. Call embed_images.")
    arrays = ([np.asarray(part, np.float32)[None, : SETTINGS["max_regions"]] for part in image] for image in images)
    return _joined([_run("image", features=features, boxes=boxes) for features, boxes in arrays])


def pixels(image: Any) -> np.ndarray:
    """Return a picture as image.onnx reads it: upright, on white, at the model's size, as uint8 RGB."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image.transpose(1, 2, 0) if image.ndim == 3 and image.shape[2] > 4 else image)
    elif not isinstance(image, Image.Image):
        image = Image.open(io.BytesIO(image if isinstance(image, bytes) else Path(image).read_bytes()))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these deep greys at 255.
        grey = np.asarray(image, np.float32).clip(0)
        whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535, grey.max())
        image = Image.fromarray(np.rint(grey * 255 / next(w for w in whites if w >= grey.max())).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")

    fit = SETTINGS["pictures"]
    height, width, resampling = fit["height"], fit["width"], Image.Resampling[fit["resampling"].upper()]
    if not fit["crop"]:
        return np.asarray(image.resize((width + fit["margin"], height + fit["margin"]), resampling))[:height, :width]
    shorter = min(image.size)
    image = _middle(image, *(min(side, 16 * shorter) for side in image.size))  # A long strip might not fit the memory.
    covering = image.resize((width * image.width // shorter, height * image.height // shorter), resampling)
    return np.asarray(_middle(covering, width, height))


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    if isinstance(items, (str, bytes, Path)):
        raise TypeError("Give a list, even of one item.")
    items = list(items)
    return (items[start : start + size] for start in range(0, len(items), size))


def _run(tower: str, **arrays: np.ndarray) -> np.ndarray:
    session = _session(tower)
    return session.run(None, {spec.name: arrays[spec.name] for spec in session.get_inputs()})[0]


def _joined(vectors: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(vectors) if vectors else np.zeros((0, SETTINGS["width"]), np.float32)


@functools.cache
def _session(tower: str) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(str(FOLDER / f"{tower}.onnx"), providers=PROVIDERS)


@functools.cache
def _tokenizer() -> Callable[[list[str]], list[Any]]:
    """Return the function that tokenises a batch. A literal "<eos>" in a text stays text."""
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        return functools.partial(tokenizer.compile().encode_batch, encode_special_tokens=True)
    tokenizer.encode_special_tokens = True
    return tokenizer.encode_batch
