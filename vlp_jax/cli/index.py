"""Encode a folder of photos or videos, or a data set, so that it can be searched. Run it again to update the index."""

import argparse
import shlex
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = "a hub name, workdir[@best], model folder or PyTorch file (default: the index's own, or else SigLIP 2)"
    parser.usage = "%(prog)s [MODEL] SOURCE --out INDEX [options]"
    # A lone argument is the source. With nargs="?", a SOURCE after an option would not be recognised.
    parser.add_argument("first", metavar="MODEL", help=model).required = False
    source = "a folder of photos or videos, Parquet or WebDataset files, a glob of any of those, or a data set"
    parser.add_argument("others", metavar="SOURCE", nargs="+", default=[], help=source).required = False
    parser.add_argument("--out", metavar="INDEX", type=Path, required=True, help="the index to create or update")
    parser.add_argument("--split", action="append", default=[], help="only this split of the source; may be repeated")
    parser.add_argument("--captions", metavar="FILE", type=Path, help="further sentences: one on each line, or a table")
    graphs = "also keep FAISS graphs (the faiss extra)"
    parser.add_argument("--approximate", action=argparse.BooleanOptionalAction, help=graphs)
    parser.add_argument("--channels", choices=("bgr", "rgb"), type=str.lower, help="the colour order of pickled clips")
    parser.add_argument("--prune", action="store_true", help="allow an update that removes most of the index")
    part = "encode only share I (from 0) of N; the last to end writes the index"
    parser.add_argument("--part", metavar="I/N", default="0/1", help=part)


def run(args: argparse.Namespace) -> None:
    if args.first is None:
        raise UserError("No source is given. Name a folder of photos or videos: vlp-jax index photos --out my-index")
    from vlp_jax.data.formats.reading import read_sentences
    from vlp_jax.inference.predictor import checked_texts
    from vlp_jax.inference.sources import IndexRequest
    from vlp_jax.inference.updating import update_index
    from vlp_jax.prepare.options import Part
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    model, source = _model_and_source(args.first, args.others)
    sentences = checked_texts(read_sentences(args.captions)) if args.captions else None
    out = args.out.expanduser()
    request = IndexRequest(source, out, args.split, sentences, args.approximate, args.channels, args.prune)
    if update_index(request, model, Part.parse(args.part)):
        log.info(f'Next: vlp-jax search {shlex.quote(str(args.out))} "a dog in the snow" --html results.html')


def _model_and_source(first: str, others: list[str]) -> tuple[str | None, str]:
    """Tell a model from the first of the files that a shell has made of a glob."""
    from vlp_jax.data.formats.paths import pattern_of

    is_like_others = all(Path(other).is_file() and Path(other).suffixes == Path(first).suffixes for other in others)
    if not others or (Path(first).is_file() and is_like_others):
        return None, pattern_of([first, *others])
    return first, pattern_of(others)
