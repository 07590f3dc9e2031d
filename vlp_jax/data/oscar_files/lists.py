"""The files that narrow a retrieval evaluation. Their keys are spelt as `Pairs.image_names` spells them."""

from pathlib import Path

from vlp_jax import files
from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.oscar_files.keys import as_list, read_by_image
from vlp_jax.errors import UserError


def read_image_keys(path: Path) -> list[str]:
    """Oscar's `--eval_img_keys_file`: the images to evaluate on, in order."""
    lines: dict[str, int] = {}
    for number, line in enumerate(files.read_unicode(path).split("\n"), start=1):
        if not (key := id_key(line)):
            continue
        if not key.isprintable():
            raise UserError(f"{path}, line {number}: {key[:40]!r} is not a key. Give one on each line, in UTF-8.")
        if key in lines:
            raise UserError(f"{path}, line {number}: the image {key} is on line {lines[key]} too. List it once.")
        lines[key] = number
    if not lines:
        raise UserError(f"{path} lists no images. Give one image key on each line.")
    return list(lines)


def read_candidates(path: Path) -> dict[str, list[tuple[str, int]]]:
    """Oscar's `--eval_caption_index_file`: each image's captions to rank, as (image key, its caption from 0)."""
    candidates = {}
    for key, value in read_by_image(path, "candidate captions").items():
        pairs = as_list(value)
        if pairs is None or not all(map(_is_candidate, pairs)):
            raise UserError(
                f"{path}: the candidates of image {key} are not a list of [image key, caption number]. "
                "Give a file such as minival_caption_indexs_top20.pt."
            )
        candidates[key] = [(id_key(image), number) for image, number in pairs]
    return candidates


def _is_candidate(pair: object) -> bool:
    match pair:
        case [int() | str(), int(number)]:
            return number >= 0
    return False
