"""Write a model as PyTorch files, under the original's names."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir[@best], model folder or PyTorch file")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder to create")
    parser.add_argument(
        "--layout",
        type=str.lower,
        help="transformers, for the model's backbone alone, or another of those in docs/converting.md "
        "(default: that of the converted file, or else the original's)",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="with --layout transformers: write the backbone even if it gives other vectors than the model does",
    )


def run(args: argparse.Namespace) -> None:
    from vlp_jax import catalogue, outputs
    from vlp_jax.train.checkpoint.loading import load_model
    from vlp_jax.weights.export import export_to_folder

    out = args.out.expanduser()
    outputs.require_vacant(out)  # Loading a model takes long.
    families = catalogue.families()
    model = load_model(args.model, families)
    export_to_folder(args.model, model, out, families, args.layout, partial=args.partial)
