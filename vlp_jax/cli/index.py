"""Encode a folder of photos or a data set, so that it can be searched."""

import argparse
import shlex
from pathlib import Path

from vlp_jax.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a LightningDOT workdir[@best], model folder or PyTorch file")
    parser.add_argument("source", metavar="PHOTOS_OR_DATASET", help="a folder of photos, or what data.path takes")
    parser.add_argument("--out", metavar="INDEX", type=Path, required=True, help="the index folder to create")
    parser.add_argument("--split", action="append", default=[], help="only this split of a data set; may be repeated")
    parser.add_argument("--captions", metavar="FILE", type=Path, help="further sentences to index, one on each line")
    parser.add_argument("--approximate", action="store_true", help="also build FAISS graphs (the faiss extra)")


def run(args: argparse.Namespace) -> None:
    from vlp_jax import files
    from vlp_jax.catalogue import KINDS
    from vlp_jax.search import Retriever
    from vlp_jax.train.loading import load_model_of_kind
    from vlp_jax.train.mesh import tune_process

    tune_process()
    files.require_vacant(args.out.expanduser())
    model = Retriever(args.model, load_model_of_kind(args.model, Retriever.kind, KINDS))
    model.index(args.source, args.out, splits=args.split, captions=args.captions or (), approximate=args.approximate)
    log.info(f'Next: vlp-jax search {shlex.quote(str(args.out))} "a dog in the snow" --html results.html')
