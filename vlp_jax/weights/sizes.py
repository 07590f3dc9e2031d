"""What a checkpoint's tensors do not reveal of a transformer: its number of attention heads, and its activation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.errors import UserError, closest
from vlp_jax.nn.layers import ACTIVATIONS
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint

_USUAL_HEAD_WIDTH = 64
_AMBIGUOUS_WIDTHS = (312, 384, 1280, 1408, 1664)  # Published models of these widths often have other heads.


def heads_of_stack(heads: Sequence[int], place: int) -> int | None:
    """Return the count that `--heads` gives for a model's first or second stack of layers. One count serves both."""
    return heads[min(place, len(heads) - 1)] if heads else None


def checked_heads(source: TorchCheckpoint, width: int, heads: int | None) -> int:
    """Return `heads` if they can share the width. For None, guess their number."""
    if heads is None:
        return width // _USUAL_HEAD_WIDTH if width % _USUAL_HEAD_WIDTH == 0 else 1
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise UserError(f"{source.origin} is {width} wide, which {heads!r} heads cannot share. Correct --heads.")
    return heads


def checked_activation(source: TorchCheckpoint, activation: str, option: str) -> str:
    """Return `activation` if we have it. An error calls it by the name of its `option`."""
    if activation not in ACTIVATIONS:
        raise UserError(f"{source.origin}: {option} {activation!r} is unknown. {closest(activation, ACTIVATIONS)}")
    return activation


def warn_of_assumed_heads(name: str, card: ModelCard) -> None:
    """Warn if the number of attention heads is a guess. A doubtful guess about a PyTorch file is refused."""
    if Path(name).expanduser().is_file():
        require_known_heads(name, card)
    if card.heads_assumed:
        log.warning(
            f"{name} has no config, so attention heads are taken to be 64 wide, as in every released model, or to be "
            "one if 64 does not divide its width. If that is wrong, convert it with --heads or --model-config."
        )


def require_known_heads(name: str, card: ModelCard) -> None:
    """Refuse to guess the attention heads of a model whose width does not imply them."""
    ambiguous = [width for width in _widths(card.config) if width in _AMBIGUOUS_WIDTHS]
    if card.heads_assumed and ambiguous:
        raise UserError(
            f"{name} has no config that gives its attention heads, and a width of {ambiguous[0]} does not imply them. "
            "Put its config.json beside it, or run `vlp-jax convert` with --heads or --model-config."
        )


def _widths(config: Mapping[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if key == "width":
            yield value
        elif isinstance(value, Mapping):
            yield from _widths(value)
