"""The part of `vlp-jax predict` that finds the aspects of posts."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from vlp_jax.errors import UserError
from vlp_jax.search.aspects import AspectModel, post_of, text_of
from vlp_jax.search.post_files import Posted, posts_in

_BATCH = 64


def rows(model: AspectModel, args: argparse.Namespace, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
    given = bool(args.aspect) or model.task == "masc"
    options = {"constrained": not args.unconstrained} | (
        {} if args.num_beams is None else {"num_beams": args.num_beams}
    )
    posts = itertools.chain(
        _typed(model, args, texts), *(posts_in(model, s, args.split, args.images) for s in args.sources)
    )
    while batch := list(itertools.islice(posts, _BATCH)):
        own, images = zip(*batch, strict=True)
        if given and (unlabelled := [post.name for post in own if post.aspects is None]):
            raise UserError(f"Post {unlabelled[0]} lists no aspects for {args.model} to judge. Add them to its file.")
        for post, aspects in zip(own, model.of_posts(own, images, given, **options), strict=True):
            yield {"id": post.name, "text": text_of(post), "aspects": [dataclasses.asdict(one) for one in aspects]}


def _typed(model: AspectModel, args: argparse.Namespace, texts: Sequence[str]) -> list[Posted]:
    if not texts and not args.sources:
        raise UserError(f'{args.model} reads posts. Give --text "The soup was great", or a file of posts.')
    if args.image and len(args.image) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(args.image)} of --image. Give one for each --text.")
    if args.aspect and (len(texts) != 1 or args.sources):
        raise UserError("--aspect goes with one --text. For more posts, list their aspects in a file.")
    if model.task == "masc" and texts and not args.aspect:
        raise UserError(f"{args.model} gives the polarity of known aspects. Name them with --aspect.")
    if not args.sources and (args.split or args.images):
        raise UserError("--split and --images go with a data set or a file of posts. For a text, give --image.")
    posts = (dataclasses.replace(post_of(text, args.aspect), name=str(n)) for n, text in enumerate(texts, 1))
    return list(itertools.zip_longest(posts, args.image))
