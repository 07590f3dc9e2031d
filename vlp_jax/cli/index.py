"""Encode a folder of photos or videos, or a data set, so that it can be searched."""

import argparse
import shlex
from pathlib import Path

from vlp_jax.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir[@best], model folder or PyTorch file")
    parser.add_argument("source", metavar="SOURCE", help="a folder of photos or videos, or what data.path takes")
    parser.add_argument("--out", metavar="INDEX", type=Path, required=True, help="the index folder to create")
    parser.add_argument("--split", action="append", default=[], help="only this split of a data set; may be repeated")
    parser.add_argument("--captions", metavar="FILE", type=Path, help="further sentences: one on each line, or a table")
    parser.add_argument("--approximate", action="store_true", help="also build FAISS graphs (the faiss extra)")
    parser.add_argument("--channels", choices=("bgr", "rgb"), type=str.lower, help="the colour order of pickled clips")


def run(args: argparse.Namespace) -> None:
    from vlp_jax import outputs, search
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    outputs.require_vacant(args.out.expanduser())  # before the model is loaded, which may take long
    search.load_dual_encoder(args.model).index(
        args.source,
        args.out,
        splits=args.split,
        captions=args.captions or (),
        approximate=args.approximate,
        channels=args.channels,
    )
    log.info(f'Next: vlp-jax search {shlex.quote(str(args.out))} "a dog in the snow" --html results.html')
