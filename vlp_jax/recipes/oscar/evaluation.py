"""Captions a whole split, scores it, and keeps the captions in the formats of the original and of COCO."""

import json
import math
from collections.abc import Callable, Iterator

from vlp_jax import files
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.layout import Pack
from vlp_jax.decoding.decoder import Decoded
from vlp_jax.metrics.captions import caption_scores, chance_cider
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.oscar.generation import Generator
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.predictions import PredictionTable, Row
from vlp_jax.train.recipe import Runner

Captions = list[tuple[str, float]]  # an image's texts with their confidences, the best first


def references_of(pairs: Pairs) -> list[list[str]]:
    """Each image's captions, without the empty ones."""
    references: list[list[str]] = [[] for _ in pairs.region_counts]
    for (_, text), image, length in zip(pairs.captions(), pairs.caption_images, pairs.caption_lengths, strict=True):
        if length:
            references[image].append(text)
    return references


def captions_by_image(
    runner: Runner, name: str, decode: Callable[[Params, Pack], Decoded], task: PairTask, generator: Generator
) -> Iterator[tuple[int, Captions]]:
    """In no particular order."""
    for plan, decoded in runner.map(name, decode, task):
        rows = zip(plan.drawn["image"].tolist(), decoded.ids_NKG.tolist(), decoded.score_NK.tolist(), strict=False)
        for image, ids_KG, score_K in rows:
            found = zip(ids_KG, score_K, strict=True)
            yield (
                image,
                [(generator.text(ids), math.exp(score)) for ids, score in found if score > -math.inf] or [("", 0.0)],
            )


def scored(runner: Runner, data: Selection, captions: list[Captions]) -> dict[str, float]:
    """Images without a reference are captioned, but not scored."""
    stem, names, references = data.prefix + data.split, data.pairs.image_names(), references_of(data.pairs)

    def row(image: int) -> Row:
        text, confidence = captions[image][0]
        return {"image": names[image], "caption": text, "confidence": confidence, "references": references[image]}

    runner.offer(PredictionTable(f"{data.prefix}captions", len(names), row))
    judged = [image for image, texts in enumerate(references) if texts]
    cells = (json.dumps([{"caption": text, "conf": conf} for text, conf in own]) for own in captions)
    keys = (files.cell_text(" ".join(name.splitlines()).expandtabs(1)) for name in names)
    runner.keep(f"{stem}.tsv", "".join(f"{key}\t{cell}\n" for key, cell in zip(keys, cells, strict=True)))
    results = [{"image_id": names[image], "caption": captions[image][0][0]} for image in judged]
    runner.keep(f"{stem}_coco_format.json", json.dumps(results))
    listed = ({"image_id": names[image], "caption": text} for image in judged for text in references[image])
    coco = {
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(listed)],
        "images": [{"id": names[image]} for image in judged],
    }
    runner.keep(f"{stem}_references.json", json.dumps(coco | {"type": "captions", "info": {}, "licenses": []}))
    written, wanted = [result["caption"] for result in results], [references[image] for image in judged]
    return caption_scores(written, wanted) | {"chance_CIDEr": chance_cider(written, wanted)}
