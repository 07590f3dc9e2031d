"""The toy in use, for `vlp-jax predict` and `vlp_jax.load`."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp

from tests.toy_system.model import FirstColour
from tests.toy_system.tasks import CaptionTask
from tests.toy_system.weights import FIRST_COLOUR
from vlp_jax.data.packing import Pack
from vlp_jax.errors import UserError
from vlp_jax.inference.predictor import TEXT_FLAGS, Flag, Predictor, Request, ResultRow, checked_texts
from vlp_jax.nn.parameters import Params
from vlp_jax.train.pack_runner import collect
from vlp_jax.train.recipe import bound

POSITION = Flag("--position", "also print which word piece decided, counted from 0", bool)
_EXAMPLES_PER_PACK = 8


class ColourReader(Predictor):
    """Tells which colour a text names first."""

    families = (FIRST_COLOUR,)
    title = "a first-colour model"
    flags = (*TEXT_FLAGS, POSITION)

    def read(self, texts: Iterable[str]) -> list[tuple[str, int]]:
        """Return each text's first colour, and the position of the word piece that decided it."""
        pieces = self.model.card.word_pieces.encoder()(checked_texts(texts))
        if not pieces or not all(pieces):
            raise UserError("There is nothing to read. Give texts that each have a word.")
        task = CaptionTask(pieces, [0] * len(pieces), _EXAMPLES_PER_PACK)
        answers = collect(self.runner, "read", self._answers, task)
        return [(self.config.colours[colour], position) for colour, position in answers.tolist()]

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        if request.inputs:
            raise UserError(f"{self.name} reads no INPUT. Give --text or --texts.")
        texts = request.sentences()
        for text, (colour, position) in zip(texts, self.read(texts), strict=True):
            yield {"text": text, "colour": colour} | ({"position": position} if request[POSITION] else {})

    def _answers(self, params: Params, pack: Pack) -> jax.Array:
        """Return a row for each example of a pack: its colour's number, and the deciding position."""
        logits_EC, position_E = bound(FirstColour(self.config), params, None)(pack["text"], len(pack["real"]))
        return jnp.stack([logits_EC.argmax(1), position_E], axis=1)
