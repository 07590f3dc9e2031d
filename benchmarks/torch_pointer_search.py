"""How the baseline finds aspects: beam search that, for every beam, decodes the whole prefix again at each step."""

from typing import Any

import torch

from benchmarks.torch_mabsa import PAD, TEXT_START, Mabsa

_PREFIX, _CLOSE = (0, 2, 2), 1

Hypothesis = tuple[float, list[int]]


def beam_search(model: Mabsa, batch: dict[str, Any], beams: int, max_len: int, max_len_a: float) -> list[Hypothesis]:
    """Each post's best score, and its classes between the prefix and the end."""
    ids, encoded, class_tokens = batch["ids"], model.encode(batch), batch["class_tokens"]
    posts, limits = len(ids), ((ids != PAD).sum(1).float() * max_len_a).long() + max_len
    own_limits: list[int] = limits.tolist()
    prefix, sums = ids.new_tensor(_PREFIX).repeat(posts, 1), torch.zeros(posts, device=ids.device)
    pools: list[list[Hypothesis]] = [[] for _ in range(posts)]
    done = [False] * posts
    while not all(done):
        lanes, length = len(prefix) // posts, prefix.shape[1]  # The first step has one lane for each post.
        fed = torch.cat([class_tokens.expand(len(ids), -1), ids[:, TEXT_START:]], 1).gather(1, prefix)
        logits = model.point(model.decode(fed, ids, encoded), ids, encoded, class_tokens)[:, -1]
        logits[:, _CLOSE] += 1e32 * (limits == length + 1)
        totals, places = (sums[:, None] + logits.log_softmax(-1)).view(posts, -1).topk(beams + lanes)
        going: list[tuple[float, int, int]] = []
        for post, (own_totals, own_places) in enumerate(zip(totals.tolist(), places.tolist(), strict=True)):
            pool, live = pools[post], []
            for rank, (total, place) in enumerate(zip(own_totals, own_places, strict=True)):
                row, chosen = divmod(post * lanes * logits.shape[1] + place, logits.shape[1])
                if chosen != _CLOSE:
                    live.append((total, row, chosen))
                elif rank < beams and not done[post]:
                    pool.append((total / max(length, len(_PREFIX) + 1), prefix[row, len(_PREFIX) :].tolist()))
            pool[:] = sorted(pool, key=lambda hypothesis: -hypothesis[0])[:beams]
            settled = len(pool) == beams and pool[-1][0] >= own_totals[0] / (max(own_limits) - 1)
            done[post] |= settled or length + 1 == own_limits[post]
            going += live[:beams]  # Finished posts keep running.
        sums, rows, classes = (torch.tensor(column, device=ids.device) for column in zip(*going, strict=True))
        prefix = torch.cat([prefix[rows], classes[:, None]], 1)
        ids, encoded, limits = ids[rows], encoded[rows], limits[rows]
    return [pool[0] for pool in pools]
