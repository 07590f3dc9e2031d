"""Turn PyTorch weights into a model folder."""

import argparse
import functools
from pathlib import Path

from vlp_jax.gpus import require_given_gpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a safetensors or torch.save file, a folder, or a hub name")
    parser.add_argument("out", metavar="OUT", type=Path, help="the model folder to create")
    parser.add_argument(
        "--kind", help="the model family, as docs/converting.md lists them (default: detected from the tensors' names)"
    )
    parser.add_argument(
        "--model-config",
        metavar="JSON",
        type=Path,
        help="the model's JSON config, for what tensors do not reveal (default: the one beside SOURCE)",
    )
    parser.add_argument(
        "--heads",
        metavar="N",
        type=int,
        nargs="+",
        help="attention heads; two for two towers, or for encoder and decoder (default: the config's, or width / 64)",
    )
    parser.add_argument("--tokenizer", help="a vocab.txt, a folder or a hub name (default: the one beside SOURCE)")
    parser.add_argument(
        "--answers",
        metavar="FILE",
        type=Path,
        help="the answers of a VQA model or a classifier: an ans2label .json or .pkl, a JSON list, or one a line "
        "(default: the ans2label file beside SOURCE)",
    )
    parser.add_argument(
        "--verify", action="store_true", help="compare the result with PyTorch and transformers (the bench extra)"
    )


def run(args: argparse.Namespace) -> None:
    from vlp_jax import catalogue
    from vlp_jax.weights.convert import Hints, convert_to_folder
    from vlp_jax.weights.verify import require_bench, verify

    require_given_gpus()
    families = catalogue.families()
    check = None
    if args.verify:
        require_bench()
        check = functools.partial(verify, args.source, families=families)
    hints = Hints(args.kind, args.model_config, tuple(args.heads or ()), args.tokenizer, args.answers)
    convert_to_folder(args.source, args.out, families, hints, check)
