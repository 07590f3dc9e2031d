"""How the baseline writes captions: beam search that encodes everything at each step, and SCST over history states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.torch_oscar import Oscar

_CPU_CHUNK = 4  # Images. At base size, the graph of an image's five samples takes over 1 GB.

Choice = Callable[[Any, int], Any]  # from logits and the position, to ids
Hypothesis = tuple[float, list[int]]


class Decoding(NamedTuple):
    lanes: int  # beams, or samples of an image
    length: int
    first_tag_position: int
    start: int
    end: int
    mask: int


class _Steps:
    """Gives the logits after a prefix. As in the original, each lane has its own copy of the tags and regions."""

    def __init__(self, model: Oscar, batch: dict[str, Any], decoding: Decoding) -> None:
        self._model, self._decoding = model, decoding
        ids, self._types, self._mask, self._regions = (
            batch[name].repeat_interleave(decoding.lanes, 0) for name in ("ids", "types", "mask", "regions")
        )
        self._tags, self._slots = ids[:, decoding.length :], torch.arange(self._mask.shape[1], device=ids.device)
        self._history: list[Any] = []
        self.start = torch.full_like(ids[:, :1], decoding.start)
        self._query = torch.full_like(self.start, decoding.mask)

    def plain(self, prefix: Any) -> Any:
        return self._read(self._model.encode(*self._whole(prefix)), prefix.shape[1])

    def with_history(self, prefix: Any) -> Any:
        """The history has the tags, the regions and then the words, and never a [MASK]."""
        position = prefix.shape[1]
        if position == 1:
            states, inputs = self._model.encode_after([], *self._whole(prefix))
            self._history = [torch.cat([one[:, 2:], one[:, :1]], 1) for one in inputs]
            return self._read(states, position)
        new = self._slots[position - 1 : position + 1]
        seen = torch.cat([self._slots[self._decoding.length :], self._slots[: position + 1]])
        states = self._model.embed(torch.cat([prefix[:, -1:], self._query], 1), self._types[:, new], new[None])
        states, inputs = self._model.encode_after(self._history, states, self._mask[:, new][:, :, seen])
        self._history = [torch.cat([old, one[:, :1]], 1) for old, one in zip(self._history, inputs, strict=True)]
        return self._model.head(states)[:, 1]

    def _whole(self, prefix: Any) -> tuple[Any, Any]:
        """The states and the mask of the prefix, a [MASK], the tag slots and the region slots."""
        caption, ids = self._slots[: prefix.shape[1] + 1], torch.cat([prefix, self._query, self._tags], 1)
        kept = torch.cat([caption, self._slots[self._decoding.length :]])
        positions = torch.cat([caption, self._decoding.first_tag_position + self._slots[: self._tags.shape[1]]])
        states = self._model.embed(ids, self._types[:, kept[: ids.shape[1]]], positions[None], self._regions)
        return states, self._mask[:, kept][:, :, kept]

    def _read(self, states: Any, position: int) -> Any:
        """The original applies the head to every text slot."""
        return self._model.head(states[:, : position + 1 + self._tags.shape[1]])[:, position]


def beam_search(model: Oscar, batch: dict[str, Any], decoding: Decoding) -> list[Hypothesis]:
    """Each image's best score and ids, from [CLS] to [SEP]."""
    steps, images, beams, last = _Steps(model, batch, decoding), len(batch["ids"]), decoding.lanes, decoding.length - 1
    prefix, sums = steps.start, torch.tensor([0] + [-1e9] * (beams - 1), device=steps.start.device).repeat(images)
    best: list[Hypothesis] = [(-torch.inf, [])] * images
    done = [False] * images
    for position in range(1, decoding.length):
        log_probs = steps.plain(prefix).float().log_softmax(-1)
        totals, places = (sums[:, None] + log_probs).view(images, -1).topk(2 * beams)
        going: list[tuple[float, int, int]] = []
        for image, (own_totals, own_places) in enumerate(zip(totals.tolist(), places.tolist(), strict=True)):
            done[image] |= best[image][0] >= own_totals[0] / last
            live: list[tuple[float, int, int]] = []
            for total, place in zip(own_totals, own_places, strict=True):
                if done[image] or len(live) == beams:
                    break
                row, word = divmod(image * beams * log_probs.shape[1] + place, log_probs.shape[1])
                if word != decoding.end and position < last:
                    live.append((total, row, word))
                elif total / position > best[image][0]:
                    best[image] = (total / position, [*prefix[row].tolist(), decoding.end])
            going += live or [(0.0, 0, 0)] * beams
        if all(done):
            break
        sums, rows, words = (torch.tensor(column, device=prefix.device) for column in zip(*going, strict=True))
        prefix = torch.cat([prefix[rows], words[:, None]], 1)
    return best


def draw(model: Oscar, batch: dict[str, Any], decoding: Decoding, choose: Choice) -> tuple[Any, Any]:
    """Each lane's mean log-probability, and the number of tokens that it chose."""
    steps = _Steps(model, batch, decoding)
    prefix, going = steps.start, torch.ones_like(steps.start[:, 0])
    total, count = going * 0.0, going * 0
    for position in range(1, decoding.length):
        logits = steps.with_history(prefix).float()
        words = choose(logits.detach(), position) * going
        total, count = total + logits.log_softmax(-1).gather(1, words[:, None])[:, 0] * going, count + going
        prefix, going = torch.cat([prefix, words[:, None]], 1), going * (words != decoding.end)
        if not going.any():
            break
    return total / count, count


def self_critical(model: Oscar, batch: dict[str, Any], decoding: Decoding, autocast: Any) -> tuple[Any, int]:
    """Accumulates the gradient for `batch["advantage"]`. Returns the loss, and the fewest tokens of any caption."""
    with torch.no_grad(), autocast:
        counts = [draw(model.eval(), batch, decoding._replace(lanes=1), lambda logits, _: logits.argmax(-1))[1]]
    losses, size = [], _CPU_CHUNK if batch["ids"].is_cpu else len(batch["ids"])
    for first in range(0, len(batch["ids"]), size):
        chunk = {name: rows[first : first + size] for name, rows in batch.items()}
        with autocast:
            log_prob, count = draw(model.train(), chunk, decoding, _at_random)
        loss = -(log_prob * chunk["advantage"].ravel()).sum() / batch["advantage"].numel()
        loss.backward()
        losses.append(loss.detach())
        counts.append(count)
    return sum(losses), int(torch.cat(counts).min())


def _at_random(logits: Any, position: int) -> Any:
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]
