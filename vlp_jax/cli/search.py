"""Find an index's images or clips from a sentence or from one like them, or its captions from an image."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vlp_jax import outputs
from vlp_jax.console import log, print_results, printable
from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from vlp_jax.inference.index import Hit, Index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("index", metavar="INDEX", help="a folder made by `vlp-jax index`")
    parser.add_argument("text", metavar="TEXT", nargs="?", help="what the picture shows")
    example = "a picture, npz file or video, or its name in the index"
    parser.add_argument("--like", metavar="PICTURE", help=f"in place of TEXT, to find similar images: {example}")
    parser.add_argument("--image", "--clip", help=f"in place of TEXT, to find captions: {example}")
    parser.add_argument("--top", metavar="K", type=int, default=10, help="how many results (default: 10)")
    parser.add_argument("--rerank", metavar="MODEL", help="a cross-encoder that puts the candidates in order")
    parser.add_argument("--depth", metavar="N", type=int, default=20, help="how many it re-ranks (default: 20, or K)")
    parser.add_argument(
        "--rerank-weight",
        metavar="W",
        type=float,
        help="for --rerank: its share of the score, from 0 to 1 (default: fitted on validation data)",
    )
    parser.add_argument("--data", metavar="PATH", help="for --rerank: the indexed data set, if it has moved")
    parser.add_argument(
        "--images", "--videos", metavar="DIR", help="the folder of the indexed pictures, if it has moved"
    )
    parser.add_argument("--approximate", action="store_true", help="use the index's FAISS graph")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--html", metavar="PAGE", type=Path, help="also write a page with the pictures")


def run(args: argparse.Namespace) -> None:
    if sum(query is not None for query in (args.text, args.like, args.image)) != 1:
        raise UserError(
            'Give one query: a sentence, as in `vlp-jax search INDEX "a dog"`, or --like PHOTO, or --image PHOTO.'
        )
    if args.like is not None and args.rerank:
        raise UserError("--rerank scores a text with an image, and --like has no text. Leave out one of them.")
    if args.rerank_weight is not None and not args.rerank:
        raise UserError("--rerank-weight is the share of the model in --rerank. Name that too, or leave it out.")
    if args.html and args.html.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html is {args.html}. Give a file name that ends in .html.")
    if args.html:
        outputs.require_replaceable(args.html.expanduser(), "search", "--html")
    print_results(lambda: _lines(args, _search(args)))


def _search(args: argparse.Namespace) -> "list[Hit]":
    from vlp_jax.inference.index import Index
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    index = Index(args.index, data=args.data, images=args.images)
    options = {name: getattr(args, name) for name in ("rerank", "depth", "rerank_weight", "approximate")}
    if args.text is not None:
        hits = index.search(args.text, args.top, **options)
    elif args.like is not None:
        hits = index.search_like(args.like, args.top, approximate=args.approximate)
    else:
        hits = index.search_captions(args.image, args.top, **options)
    if args.html:
        _write_page(args, index, hits)
    return hits


def _write_page(args: argparse.Namespace, index: "Index", hits: "list[Hit]") -> None:
    from vlp_jax.inference.page import write_page

    page = args.html.expanduser()
    with outputs.writing(page, "search", "--html"):
        write_page(page, index, args.text or args.like or args.image, hits, is_text=args.text is not None)
    log.info(f"Wrote {args.html}")


def _lines(args: argparse.Namespace, hits: "list[Hit]") -> Iterator[str]:
    from vlp_jax.data.clips.frames import ClipSpan

    if args.json:
        yield json.dumps([hit.as_json(rank) for rank, hit in enumerate(hits, 1)], indent=2)
        return
    for rank, hit in enumerate(hits, 1):
        score = hit.score if hit.rerank_score is None else hit.rerank_score
        place = ClipSpan(str(hit.path), hit.start, hit.end) if hit.path else hit.image
        yield f"{rank:3}  {score:8.3f}  {printable(str(hit.caption if args.image else place))}"
