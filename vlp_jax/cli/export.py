"""Write a model as PyTorch files, as ONNX graphs, or for sentence-transformers, with a model card."""

import argparse
from pathlib import Path

from vlp_jax import outputs
from vlp_jax.errors import UserError

_PYTORCH_USAGE = (
    "`model.safetensors` and `pytorch_model.bin` hold the same tensors, under the names of the {layout} layout. "
    "`vlp_jax.load` opens this folder too."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, workdir[@best], model folder or PyTorch file")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the folder to create")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("pytorch", "onnx", "sentence-transformers"),
        default="pytorch",
        help="onnx is for a dual encoder, and sentence-transformers for its text tower (default: pytorch)",
    )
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
    out = args.out.expanduser()
    outputs.require_vacant(out)  # Loading a model takes long.
    if args.format == "pytorch":
        _export_pytorch(args, out)
    elif args.layout or args.partial:
        raise UserError(f"--layout and --partial are for PyTorch files. Leave them out, or --format {args.format}.")
    else:
        _export_dual_encoder(args, out)


def _export_pytorch(args: argparse.Namespace, out: Path) -> None:
    from vlp_jax import catalogue
    from vlp_jax.export.card import write_card
    from vlp_jax.train.checkpoint.loading import load_model
    from vlp_jax.weights.export import export_to_folder

    families = catalogue.families()
    model = load_model(args.model, families)
    usage = _PYTORCH_USAGE.format(layout=args.layout or "original")
    if args.layout == "transformers":
        usage += " That layout has the backbone alone, and any scores below are those of the whole model."

    def add_card(folder: Path) -> None:
        write_card(folder, args.model, model, usage, library="pytorch")

    export_to_folder(args.model, model, out, families, args.layout, partial=args.partial, add_files=add_card)


def _export_dual_encoder(args: argparse.Namespace, out: Path) -> None:
    from vlp_jax import opening
    from vlp_jax.export import onnx_folder, sentence_folder
    from vlp_jax.precision import auto_means

    if args.format == "onnx":
        onnx_folder.require_extra()
    export = onnx_folder.export_onnx if args.format == "onnx" else sentence_folder.export_sentence_model
    with auto_means("float32"):
        encoder = opening.load_dual_encoder(args.model)
        export(encoder, encoder.model, out)
