"""A trained head on its trunk, in use."""

from collections.abc import Iterable, Sequence
from typing import Any

from vlp_jax.errors import UserError
from vlp_jax.heads.head import Head, require_head
from vlp_jax.heads.model import HEAD, HeadOnTrunk
from vlp_jax.heads.trunk import Trunk
from vlp_jax.precision import activation_dtype
from vlp_jax.train.checkpoint.loading import load_model, split_checkpoint
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.weights.folder import has_card, read_card

_CALLS = {"both": "model(texts, images)", "text": "model(texts)", "pictures": "model(images=images)"}


class HeadModel:
    """A pretrained model with a user's head. Call it on texts and pictures."""

    def __init__(self, name: str, head: type[Head], trunks: Sequence[type[Trunk]]) -> None:
        require_head(head)
        folder = split_checkpoint(name)[0]
        if not has_card(folder) or read_card(folder).kind != HEAD.name:
            raise UserError(
                f"{name} is not a run with a head of your own. Name the workdir that vlp_jax.fit made with "
                f"{head.__name__}, or leave out the head."
            )
        model = load_model(name, [HEAD])
        self.name = name
        self._network = HeadOnTrunk.of_card(head, name, model.card, trunks, activation_dtype("auto"))
        self._runner = PackRunner.local(model.weights)

    def __call__(self, texts: Iterable[str] | None = None, images: Iterable[Any] | None = None) -> Any:
        """Return the head's outputs as NumPy arrays, with a row for each text and the picture or clip at its place.

        A list of one goes with all of the other. Pictures are given as the pretrained model's own predictor takes them.
        """
        trunk = self._network.trunk
        if (texts is not None, images is not None) != (trunk.reads_text, trunk.reads_pictures):
            raise UserError(f'The head of {self.name} has inputs = "{trunk.inputs}". Call {_CALLS[trunk.inputs]}.')
        task = trunk.task_of(() if texts is None else texts, () if images is None else images)
        return self._network.outputs(self._runner, task)
