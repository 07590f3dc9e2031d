"""Caption photos, score photos or videos against sentences, find the aspects of posts, or judge idioms."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax.console import print_results, printable
from vlp_jax.errors import UserError

_OPTIONS: dict[str, tuple[type, str]] = {
    "num_beams": (int, "beams; 1 is greedy (default: 5)"),
    "num_keep_best": (int, "how many of the beams to print (default: 1)"),
    "length_penalty": (float, "above 1 favours longer beams (default: 1)"),
    "repetition_penalty": (float, "above 1 discourages tokens that have been used (default: 1)"),
    "max_gen_length": (int, "the most tokens, plus two (default: as the model was trained)"),
    "sample": (int, "draw so many captions at random, in place of a search"),
    "temperature": (float, "with --sample: divides the logits (default: 1)"),
    "top_k": (int, "with --sample: only so many of the likeliest tokens"),
    "top_p": (float, "with --sample: only the likeliest tokens that make up this probability"),
    "seed": (int, "with --sample (default: 0)"),
}
_OF_POSTS = ("image", "images", "aspect", "given_aspects", "no_images", "unconstrained")
_OF_SAMPLING, _OF_SEARCH = {"temperature", "top_k", "top_p", "seed"}, {"num_beams", "num_keep_best", "length_penalty"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir[@best], model folder or PyTorch checkpoint")
    inputs = "a picture, npz file, video, folder, data set, or file of posts or idioms; those may come as --text too"
    # With nargs="*", an INPUT after an option would not be recognised.
    parser.add_argument("sources", metavar="INPUT", nargs="+", default=[], help=inputs).required = False
    parser.add_argument("--split", action="append", default=[], help="only this split of a data set; may be repeated")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    scoring = parser.add_argument_group("with a retrieval, video, aspect or idiom model")
    scoring.add_argument("--text", action="append", default=[], help="a sentence, post or idiom; may be repeated")
    scoring.add_argument("--texts", metavar="FILE", type=Path, help="further ones: one on each line, or a table")
    scoring.add_argument("--encoding", metavar="NAME", help="of a file of those, such as gbk, if it is not Unicode")
    posts = parser.add_argument_group("with an aspect model, which also takes --num-beams (default: 4)")
    posts.add_argument("--image", action="append", default=[], help="the photo of each --text")
    posts.add_argument("--images", metavar="DIR", type=Path, help="the photos of a file of posts (default: beside it)")
    posts.add_argument("--aspect", action="append", default=[], help="a term of --text to judge; may be repeated")
    posts.add_argument("--given-aspects", action="store_true", help="judge the aspects that INPUT lists")
    posts.add_argument("--no-images", action="store_true", help="read the texts alone, though the model reads images")
    posts.add_argument("--unconstrained", action="store_true", help="decode as the original, which allows bad spans")
    videos = parser.add_argument_group("with a video model")
    videos.add_argument("--window", metavar="S", type=float, help="seconds scored at a time (default: as trained)")
    videos.add_argument("--plot", metavar="FILE", type=Path, help="also draw the scores, as PNG, SVG or PDF")
    idioms = parser.add_argument_group("with an idiom model")
    idioms.add_argument("--context", action="append", default=[], help="a passage that uses each --text")
    captioning = parser.add_argument_group("with a caption model")
    for name, (kind, meaning) in _OPTIONS.items():
        captioning.add_argument(_flag(name), type=kind, metavar="N" if kind is int else "X", help=meaning)


def run(args: argparse.Namespace) -> None:
    print_results(lambda: [json.dumps(list(_rows(args)), indent=2)] if args.json else map(_lines, _rows(args)))


def _lines(row: dict[str, Any]) -> str:
    if "aspects" in row:
        found = [[str(one["start"]), str(one["end"]), one["polarity"] or "-", one["term"]] for one in row["aspects"]]
        return "\n".join("\t".join(map(printable, [row["id"], *line])) for line in found or [[]])
    if "idiom" in row:
        guesses = row["probabilities"] | ({"candidates": row["candidates"]} if row["candidates"] else {})
        lines = [[row["idiom"], head, *(f"{k} {p:.3f}" for k, p in each.items())] for head, each in guesses.items()]
        return "\n".join([*("\t".join(map(printable, line)) for line in lines), *filter(None, [row["tree"]])])
    if "video" in row:
        times = [row["video"], f"{row['start']:.2f}", f"{row['end']:.2f}"]
        lines = [[*times, f"{one['score']:.4f}", one["text"]] for one in row["scores"]]
        return "\n".join("\t".join(map(printable, line)) for line in lines)
    cells = [row["caption"]] if "caption" in row else [f"{row['score']:.4f}", row["text"]]
    lines = [cells, *([other["caption"]] for other in row.get("others", ()))]
    return "\n".join("\t".join(map(printable, [row["image_id"], *line])) for line in lines)


def _rows(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from vlp_jax import search
    from vlp_jax.data.formats.reading import read_sentences
    from vlp_jax.inference.named_images import named_batches
    from vlp_jax.recipes.affection import predictor
    from vlp_jax.recipes.clip4mc.predictor import video_rows
    from vlp_jax.recipes.mabsa.predictor import aspect_rows
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if misplaced := options.keys() & (_OF_SEARCH if "sample" in options else _OF_SAMPLING):
        raise UserError(
            f"{_flag(min(misplaced))} does nothing with{'out' * ('sample' not in options)} --sample. Remove it."
        )
    if not 1 <= options.get("sample", 1) <= 64:
        raise UserError(f"--sample is {args.sample}. Give 1 to 64.")
    model = search.load(args.model)
    if isinstance(model, search.Index):
        raise UserError(f"{args.model} is an index. Query it with `vlp-jax search`.")
    others = [*options, *(name for name in (*_OF_POSTS, "split") if getattr(args, name))]
    if isinstance(model, search.IdiomModel):
        if others := others + [name for name in ("window", "plot") if getattr(args, name) is not None]:
            raise UserError(f"{_flag(others[0])} is not for idiom models such as {args.model}. Remove it.")
        yield from predictor.idiom_rows(model, args)
        return
    if args.context:
        raise UserError(f"--context is for idiom models, and {args.model} is not one. Remove it.")
    of_lines = args.texts and not isinstance(model, search.AspectModel)  # That one keeps their spaces.
    texts = args.text + (read_sentences(args.texts, args.encoding) if of_lines else [])
    if isinstance(model, search.VideoModel):
        if others:
            raise UserError(f"{_flag(others[0])} is not for video models such as {args.model}. Remove it.")
        yield from video_rows(model, args, texts)
        return
    if args.window is not None or args.plot:
        raise UserError(f"--window and --plot are for video models, and {args.model} is not one. Remove them.")
    if isinstance(model, search.AspectModel):
        if misplaced := options.keys() - {"num_beams"}:
            raise UserError(
                f"{_flag(min(misplaced))} is for caption models, and {args.model} finds aspects. Remove it."
            )
        yield from aspect_rows(model, args)
        return
    if of_posts := [name for name in _OF_POSTS if getattr(args, name)]:
        raise UserError(
            f"{_flag(of_posts[0])} is for aspect models. Remove it, and name the images after {args.model}."
        )
    if not args.sources:
        raise UserError(f"No image is given. Name a picture, a folder or a data set after {args.model}.")
    if isinstance(model, search.Captioner) and texts:
        raise UserError(
            f"{args.model} writes captions, and cannot score them. Leave out --text, or give a retrieval model."
        )
    if not isinstance(model, search.Captioner) and (options or not texts):
        raise UserError(
            f'{args.model} scores sentences, and cannot caption. Give --text "a dog", and no decoding options.'
        )

    for batch in named_batches(model, args.sources, args.split):
        names, images = zip(*batch, strict=True)
        if isinstance(model, search.Captioner):
            yield from _captions(model, names, images, dict(options))
            continue
        for name, scores in zip(names, model.score_all(texts, images).tolist(), strict=True):
            for score, text in sorted(zip(scores, texts, strict=True), key=lambda pair: -pair[0]):
                yield {"image_id": name, "text": text, "score": score}


def _captions(model: Any, names: Any, images: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    count = options.pop("sample", None)
    found = model.caption(images, **options) if count is None else model.sample(images, count=count, **options)
    for name, caption in zip(names, found, strict=True):
        first, *others = ({"caption": one.text, "conf": one.conf} for one in (caption, *caption.others))
        yield {"image_id": name} | first | ({"others": others} if others else {})


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
