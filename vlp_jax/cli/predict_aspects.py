"""The part of `vlp-jax predict` that finds the aspects of posts."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.annotations.texts import read_texts
from vlp_jax.errors import UserError
from vlp_jax.search.aspects import AspectModel, post_of, text_of
from vlp_jax.search.post_files import Posted, PostReader

_BATCH = 64


def rows(model: AspectModel, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    given = bool(args.aspect) or args.given_aspects or model.task == "masc"
    options = ({"constrained": False} if args.unconstrained else {}) | (
        {} if args.num_beams is None else {"num_beams": args.num_beams}
    )
    if given and options:
        raise UserError("Given aspects are judged without a search. Remove --num-beams and --unconstrained.")
    reader = PostReader(
        model, args.split, args.images and args.images.expanduser(), args.no_images, given, args.encoding
    )
    typed = _typed(args, given)
    if typed and model.reads_images and not (args.image or args.no_images):
        log.warning(f"{args.model} was trained on posts with their images, and these texts come without. See --image.")
    posts = itertools.chain(typed, *map(reader.posts_in, args.sources))
    while batch := list(itertools.islice(posts, _BATCH)):
        own, images = zip(*batch, strict=True)
        if given and (unlabelled := [post.name for post in own if post.aspects is None]):
            raise UserError(f"Post {unlabelled[0]} lists no aspects for {args.model} to judge. Add them to its file.")
        for post, aspects in zip(own, model.of_posts(own, images, given, **options), strict=True):
            yield {"id": post.name, "text": text_of(post), "aspects": [dataclasses.asdict(one) for one in aspects]}


def _typed(args: argparse.Namespace, given: bool) -> list[Posted]:
    """A line of --texts has its number, and is kept as it is, so that ids and offsets hold in that file."""
    if args.text and args.texts:
        raise UserError("--text and --texts would number their posts alike. Give one of them.")
    texts = read_texts(args.texts, args.encoding) if args.texts else dict(enumerate(args.text, 1))
    if not texts and not args.sources:
        raise UserError(f'{args.model} reads posts. Give --text "The soup was great", or a file of posts.')
    if args.image and args.no_images:
        raise UserError("--image and --no-images contradict each other. Remove one.")
    if args.image and len(args.image) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(args.image)} of --image. Give one for each --text.")
    if args.aspect and (len(texts) != 1 or args.sources):
        raise UserError(
            "--aspect goes with one --text. For more, list the aspects in a file, and give --given-aspects."
        )
    if given and texts and not args.aspect:
        raise UserError(f"{args.model} is to judge known aspects. Name them with --aspect.")
    if not args.sources and (args.split or args.images):
        raise UserError("--split and --images go with a data set or a file of posts. For a text, give --image.")
    posts = (dataclasses.replace(post_of(text, args.aspect), name=str(number)) for number, text in texts.items())
    return list(itertools.zip_longest(posts, args.image))
