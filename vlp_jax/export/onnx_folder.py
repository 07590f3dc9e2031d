"""Exports a dual encoder as two ONNX graphs, its tokeniser, and `encode.py`, which runs them without JAX."""

import dataclasses
import runpy
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from vlp_jax import extras, files, outputs
from vlp_jax.console import log
from vlp_jax.data.cached import evenly_spaced
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError
from vlp_jax.export import card
from vlp_jax.export.portable import Exportable, Towers
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.weights.folder import Model

TEMPLATES = Path(__file__).parent / "templates"
_LEAST_COSINE = 0.999
_USAGE = """\
`text.onnx` and `image.onnx` are the two towers, with their pooling and projection, for batches of any size.
`encode.py` prepares their inputs. It needs `pip install onnxruntime tokenizers pillow numpy`, and nothing else.

```python
from encode import {function}, embed_texts

scores = {function}([{example}]) @ embed_texts(["a dog", "a cat"]).T
```

| Graph | Input | Type | Shape |
|---|---|---|---|
{inputs}

Both give `vectors`, float32 [batch, {width}]. A text's score for a picture is the inner product of the two.
On made-up inputs, the lowest cosine between these vectors and those of vlp_jax was {cosine:.6f}."""


def require_extra() -> None:
    for module in ("onnx", "onnxruntime"):
        extras.require(module, "onnx", "--format onnx")


def export_onnx(encoder: Exportable, model: Model, out: Path) -> None:
    """Write the folder, once onnxruntime has been seen to give the model's own vectors from it."""
    from vlp_jax.export.to_onnx import write_tower

    tokenizer, towers = encoder.standalone_tokenizer(), encoder.towers()
    settings = {
        "width": encoder.width,
        "logit_scale": encoder.scale,
        "logit_bias": encoder.bias,
        "unescape_html": isinstance(model.card.tokenizer, ClipPairs),
        "pictures": dataclasses.asdict(towers.fit) if towers.fit else None,
        "max_regions": model.card.config.get("max_regions"),
    }
    if not towers.fit:
        log.warning(
            f"{encoder.name} reads regions from {model.card.features or 'a detector'}, which is no SigLIP or CLIP. "
            "So image.onnx takes features and boxes, as encode.py's embed_regions does, and not pictures."
        )
    with outputs.staged(out) as draft:
        draft.mkdir()
        files.write_text(draft / "tokenizer.json", tokenizer.to_str())
        files.write_json(draft / "encoder.json", settings)
        shutil.copyfile(TEMPLATES / "encode.py", draft / "encode.py")
        write_tower(towers.text, draft / "text.onnx")
        write_tower(towers.image, draft / "image.onnx")
        cosine = _lowest_cosine(encoder, towers, tokenizer.get_vocab(), draft)
        if not cosine >= _LEAST_COSINE:
            raise UserError(
                f"The ONNX graphs of {encoder.name} give other vectors than it does (cosine {cosine:.4f}), so they are "
                "not kept. Check that its weights are finite, and upgrade onnxruntime."
            )
        card.write_card(draft, encoder.name, model, _usage(towers, encoder.width, cosine), library="onnx")
    log.info(f"onnxruntime gives the model's vectors, with a cosine of at least {cosine:.6f}.")
    log.info(f"Wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")


def _lowest_cosine(encoder: Exportable, towers: Towers, vocabulary: Iterable[str], folder: Path) -> float:
    """Run the exported `encode.py` and the model on made-up inputs, and compare their vectors."""
    exported = runpy.run_path(str(folder / "encode.py"))
    rng = np.random.default_rng(0)
    if towers.fit:
        blocks = rng.integers(256, size=(2, 6, 8, 3), dtype=np.uint8)
        pictures = [Image.fromarray(block_HWC).resize((120, 90)) for block_HWC in blocks]
        theirs, ours = exported["embed_images"](pictures), encoder.embed_images(pictures)
    else:
        width = int(towers.image.inputs["features"].shape[1])
        corners_R22 = np.sort(rng.random((3, 2, 2), np.float32), axis=1)
        regions = rng.random((3, width), np.float32), corners_R22.reshape(3, 4)
        theirs, ours = exported["embed_regions"]([regions]), encoder.embed_images([Regions(*regions)])
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha() and word.islower())
    texts = [" ".join(words[number] for number in evenly_spaced(len(words), count)) for count in (1, 4)]
    theirs = np.concatenate([theirs, exported["embed_texts"](texts)])
    ours = np.concatenate([ours, encoder.embed_texts(texts)])
    return float((unit_vectors(theirs) * unit_vectors(ours)).sum(1).min())


def _usage(towers: Towers, width: int, cosine: float) -> str:
    inputs = [
        f"| `{graph}.onnx` | `{name}` | {np.dtype(dtype).name} | [{', '.join(map(str, ('batch', *shape)))}] |"
        for graph, tower in (("text", towers.text), ("image", towers.image))
        for name, (shape, dtype) in tower.inputs.items()
    ]
    function, example = ("embed_images", '"dog.jpg"') if towers.fit else ("embed_regions", "(features, boxes)")
    return _USAGE.format(function=function, example=example, inputs="\n".join(inputs), width=width, cosine=cosine)
