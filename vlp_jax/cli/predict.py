"""Caption or classify photos, score videos against sentences, find the aspects of posts, or judge idioms."""

import argparse
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp_jax import catalogue
from vlp_jax.console import print_results, printable
from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from vlp_jax.inference.predictor import Flag, Predictor, Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every predictor, grouped by the models that take them. This imports all systems."""
    parser.add_argument("model", metavar="MODEL", help="a hub name, workdir[@best], model folder or PyTorch file")
    inputs = "a picture, npz file, video, folder, shard, data set, or file of posts or idioms, which may be --text too"
    # With nargs="*", an INPUT after an option would not be recognised.
    parser.add_argument("inputs", metavar="INPUT", nargs="+", default=[], help=inputs).required = False
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    out = "write them to a .csv or .jsonl file; after a kill, the same command goes on"
    parser.add_argument("--out", metavar="FILE", type=Path, help=out)
    groups = {}
    for flag, helps in _all_flags().items():
        heading = f"with {_any_of(helps)}"
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        groups[heading].add_argument(flag.name, dest=flag.name, default=None, **_argparse_settings(flag, helps))


def run(args: argparse.Namespace) -> None:
    if not args.out:
        print_results(lambda: _lines(args))
        return
    from vlp_jax.inference import results_file

    if args.json:
        raise UserError("--json prints the results, and --out writes them. Give one: --out FILE.jsonl writes JSON.")
    out = args.out.expanduser()
    results_file.require_writable(out)
    model = _load(args)
    results_file.write_results(model, _request(args, model), out)


def _load(args: argparse.Namespace) -> "Predictor":
    from vlp_jax import opening
    from vlp_jax.inference.index import Index
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    model = opening.load(args.model)
    if isinstance(model, Index):
        raise UserError(f"{args.model} is an index. Query it with `vlp-jax search`.")
    return model


def _lines(args: argparse.Namespace) -> Iterator[str]:
    model = _load(args)
    rows = model.predict_rows(_request(args, model))
    if args.json:
        yield json.dumps(list(rows), indent=2)
        return
    for row in rows:
        for cells in model.format_row(row):
            yield "\t".join(map(printable, cells))


def _request(args: argparse.Namespace, model: "Predictor") -> "Request":
    """Return what the command asks of the model, and refuse a flag that the model does not take."""
    from vlp_jax.inference.predictor import Request

    values = {}
    for flag, helps in _all_flags().items():
        value = getattr(args, flag.name)
        if value is None:
            continue
        if flag not in model.flags:
            raise UserError(f"{flag.name} is for {_any_of(helps)}, and {model.name} is {model.title}. Remove it.")
        values[flag] = value
    return Request(args.inputs, values)


def _all_flags() -> "dict[Flag, dict[str, str]]":
    """Return every flag, with its help by the title of each predictor that takes it."""
    flags: dict[Flag, dict[str, str]] = {}
    for predictor in catalogue.predictors():
        for flag in predictor.flags:
            flags.setdefault(flag, {})[predictor.title] = flag.help
    return flags


def _argparse_settings(flag: "Flag", helps: dict[str, str]) -> dict[str, Any]:
    text = flag.help
    if len(set(helps.values())) > 1:
        text = "; ".join(f"with {title}: {meaning}" for title, meaning in helps.items())
    if flag.repeated:
        text += "; may be repeated"
    text = text.replace("%", "%%")
    if flag.type is bool:
        return {"action": "store_true", "help": text}
    action = "append" if flag.repeated else "store"
    return {"action": action, "type": flag.type, "metavar": flag.metavar or flag.keyword.upper(), "help": text}


def _any_of(titles: Collection[str]) -> str:
    """Join titles as "a, b or c"."""
    *others, last = titles
    return f"{', '.join(others)} or {last}" if others else last
