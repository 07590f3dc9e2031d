"""Write a model as PyTorch files, under the original's names."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir[@best], model folder or PyTorch file")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder to create")
    parser.add_argument(
        "--layout",
        type=str.lower,
        help="transformers, for the model's BERT, BART or CLIP alone; mineclip, for a clip4mc; lightningdot, for a "
        "uniter that is to start or teach one (default: that of the converted file, or else the original's)",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="with --layout transformers: write the backbone even if it gives other vectors than the model does",
    )


def run(args: argparse.Namespace) -> None:
    from vlp_jax import catalogue, files
    from vlp_jax.train.checkpoint.loading import load_model
    from vlp_jax.weights.export import export_to_folder

    files.require_vacant(out := args.out.expanduser())
    export_to_folder(
        args.model,
        load_model(args.model, catalogue.families()),
        out,
        catalogue.families(),
        args.layout,
        partial=args.partial,
    )
