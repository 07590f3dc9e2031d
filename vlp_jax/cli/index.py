"""Encode a folder of photos or videos, or a data set, so that it can be searched."""

import argparse
import shlex
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir[@best], model folder or PyTorch file")
    parser.add_argument("source", metavar="SOURCE", help="a folder of photos or videos, or what data.path takes")
    parser.add_argument("--out", metavar="INDEX", type=Path, required=True, help="the index folder to create")
    parser.add_argument("--split", action="append", default=[], help="only this split of a data set; may be repeated")
    parser.add_argument("--captions", metavar="FILE", type=Path, help="further sentences: one on each line, or a table")
    parser.add_argument("--approximate", action="store_true", help="also build FAISS graphs (the faiss extra)")
    parser.add_argument("--channels", choices=("bgr", "rgb"), type=str.lower, help="of CLIP4MC's pickles")


def run(args: argparse.Namespace) -> None:
    from vlp_jax import catalogue, files
    from vlp_jax.gpus import require_given_gpus
    from vlp_jax.search import Retriever, VideoModel
    from vlp_jax.train.checkpoint.loading import load_model
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    require_given_gpus()
    files.require_vacant(args.out.expanduser())
    model = load_model(args.model, catalogue.families())
    options = {"splits": args.split, "captions": args.captions or (), "approximate": args.approximate}
    if VideoModel.suits(model.card):
        VideoModel(args.model, model).index(args.source, args.out, channels=args.channels, **options)
    elif not Retriever.suits(model.card):
        raise UserError(
            f"{args.model} is of the kind {model.card.kind}, and a lightningdot model is needed here, or for videos "
            "a clip4mc or clip. Name one."
        )
    elif args.channels:
        raise UserError(f"--channels is for clips, and {args.model} reads photos. Remove it.")
    else:
        Retriever(args.model, model).index(args.source, args.out, **options)
    log.info(f'Next: vlp-jax search {shlex.quote(str(args.out))} "a dog in the snow" --html results.html')
