"""The class that a user writes, and the features that it is given.

Shapes: N examples, L tokens, R regions, D a width.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax

from vlp_jax.errors import UserError
from vlp_jax.heads.targets import Example
from vlp_jax.nn.answering import Inputs


class Head(nn.Module):
    """The base class of a user's own head, which is a Flax module with a target and a loss.

    A subclass defines `__call__(features)`, `target` and `loss`. Its fields are set as `config.model.NAME`.
    """

    inputs: ClassVar[Inputs] = "both"  # With "pictures", an example is a picture. Otherwise it is a text.
    maximise: ClassVar[str] = ""  # The figure whose highest value picks the best checkpoint,
    minimise: ClassVar[str] = "loss"  # or else the one whose lowest does.

    def __call__(self, features: "Features") -> Any:
        """Return an array, or a dict of arrays, with a row for each example."""
        raise NotImplementedError

    def target(self, example: Example) -> Any:
        """Return what an example should give: a number, an array, or a dict of those. None leaves it out."""
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Any) -> Any:
        """Return each example's loss, or a dict that has it as `loss` beside other values to average."""
        raise NotImplementedError

    def metrics(self, outputs: Any, targets: Any) -> Mapping[str, float]:
        """Return figures that are no mean over examples, from the NumPy outputs and targets of a whole split."""
        return {}

    @property
    def training(self) -> bool:
        """Whether this call is a step of training, in which dropout should be on."""
        return self.has_rng("dropout")


class Features:
    """What the pretrained model makes of a batch of examples. All but the masks are float32."""

    def __init__(self, arrays: Mapping[str, jax.Array]) -> None:
        self._arrays = arrays
        self.read: set[str] = set()  # The names that have been asked for. A trunk need not compute the others.

    @property
    def pooled(self) -> jax.Array:
        """[N, D]: one vector for all that the model reads of an example."""
        return self._array("pooled")

    @property
    def text(self) -> jax.Array:
        """[N, D]: a vector for the text."""
        return self._array("text")

    @property
    def image(self) -> jax.Array:
        """[N, D]: a vector for the picture or clip."""
        return self._array("image")

    @property
    def tokens(self) -> jax.Array:
        """[N, L, D]: the state of each token of the text, and then padding."""
        return self._array("tokens")

    @property
    def token_mask(self) -> jax.Array:
        """[N, L]: which of `tokens` are not padding."""
        return self._array("token_mask")

    @property
    def regions(self) -> jax.Array:
        """[N, R, D]: the state of each region, patch or frame, and then padding."""
        return self._array("regions")

    @property
    def region_mask(self) -> jax.Array:
        """[N, R]: which of `regions` are not padding."""
        return self._array("region_mask")

    def _array(self, name: str) -> jax.Array:
        if name not in self._arrays:
            inputs = "text" if "text" in self._arrays else "pictures"
            raise UserError(
                f'The head reads features.{name}, but has inputs = "{inputs}". '
                f'Set inputs = "both", or read one of {", ".join(sorted(self._arrays))}.'
            )
        self.read.add(name)
        return self._arrays[name]

    def __jax_array__(self) -> jax.Array:
        raise UserError("A head is given several features, and not one array. Choose one, such as features.pooled.")


def require_head(head: Any) -> None:
    """Refuse anything but a complete subclass of `Head`."""
    if isinstance(head, Head):
        name = type(head).__name__
        raise UserError(f"Give the class {name}, not an instance. Its fields are set as config.model.NAME.")
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise UserError(f"{head!r} is not a subclass of vlp_jax.Head. Give the class of your head.")
    for method in ("__call__", "target", "loss"):
        if getattr(head, method) is getattr(Head, method):
            raise UserError(f"{head.__name__} lacks the method {method}. Define it.")
    for unread, meant in (("maximize", "maximise"), ("minimize", "minimise")):
        if hasattr(head, unread):
            raise UserError(f"{head.__name__}.{unread} would not pick the best checkpoint. Spell it {meant}.")
