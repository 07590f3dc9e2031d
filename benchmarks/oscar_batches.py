"""Our examples as the original Oscar pads them: fixed slots for caption, tags and regions, and a square mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.baseline import Batch
from vlp_jax.recipes.oscar.model import BOX_COLUMNS
from vlp_jax.recipes.oscar.tasks import TAG, Lengths


def padded(examples: Sequence[Any], lengths: Lengths, region_slots: int) -> Batch:
    """Examples without labels are for decoding, and have a caption of `lengths.generated` slots."""
    rows = [_row(example, lengths, region_slots) for example in examples]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def for_decoding(recipe: Any, examples: Sequence[Any], lanes: int) -> Batch:
    """With the fields of `torch_decoding.Decoding`."""
    lengths, symbols = recipe.lengths, [recipe.tokenizer.ids[name] for name in ("[CLS]", "[SEP]", "[MASK]")]
    decoding = np.array([lanes, lengths.generated, max(lengths.caption, lengths.generated), *symbols])
    return padded(examples, lengths, recipe.model.config.max_regions) | {"decoding": decoding}


def _row(example: Any, lengths: Lengths, region_slots: int) -> Batch:
    training, is_tag = example.labels is not None, example.parts == TAG
    words, tags = example.ids[~is_tag], example.ids[is_tag]
    first_tag = lengths.caption if training else lengths.generated
    text_slots, caption = first_tag + lengths.tag_slots, len(words) if training else first_tag
    tag_slots = first_tag + np.arange(len(tags))

    ids, types, labels = (np.full(text_slots, empty, np.int64) for empty in (0, 0, -1))
    ids[: len(words)], ids[tag_slots], types[tag_slots] = words, tags, 1
    if training:
        labels[example.scored] = example.labels

    context = np.append(tag_slots, text_slots + np.arange(example.region_count))
    mask = np.zeros((text_slots + region_slots,) * 2, np.int64)
    mask[:caption, :caption] = np.tri(caption)
    mask[np.ix_(np.append(np.arange(caption), context), context)] = 1

    regions = np.hstack([example.regions.features_RD, example.regions.geometry_R7[:, :BOX_COLUMNS]], dtype=np.float32)
    regions = np.pad(regions, ((0, region_slots - len(regions)), (0, 0)))
    return {"ids": ids, "types": types, "labels": labels, "mask": mask, "regions": regions}
