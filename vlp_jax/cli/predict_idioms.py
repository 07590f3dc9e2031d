"""The part of `vlp-jax predict` that gives the feeling of idioms."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax.data.idioms.passages import read_uses
from vlp_jax.errors import UserError
from vlp_jax.search.idioms import Feeling, IdiomModel

_BATCH = 1024


def rows(model: IdiomModel, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    paths = [Path(name).expanduser() for name in (*args.sources, *filter(None, [args.texts]))]
    if not args.text and not paths:
        raise UserError(f'{args.model} reads idioms. Give --text "see red", or a file of them.')
    texts = args.text * len(args.context) if len(args.text) == 1 and args.context else args.text
    if args.context and len(args.context) != len(texts):
        raise UserError(f"There are {len(texts)} of --text and {len(args.context)} of --context. Give one for each.")
    uses = iter([use for path in paths for use in read_uses(path, args.encoding, model.reads_context)])
    yield from map(_row, model.predict(texts, args.context or None))
    while batch := list(itertools.islice(uses, _BATCH)):
        yield from map(_row, model.of_uses(batch))


def _row(feeling: Feeling) -> dict[str, Any]:
    return dataclasses.asdict(feeling) | {"tree": feeling.tree}
