import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.decoding.decoder import Decoder, Shaping, Symbols
from vlp_jax.decoding.strategies import beam_search, choose_at_random, choose_greedily, draw_sequences

SYMBOLS, VOCAB, LENGTH, INPUTS = Symbols(start=1, end=2, pad=0), 5, 5, 40
TABLE_NHV = 1.5 * np.random.default_rng(0).normal(size=(INPUTS, VOCAB**LENGTH, VOCAB)).astype(np.float32)


def toy(lanes, symbols=SYMBOLS, table_NHV=TABLE_NHV):
    """A model whose logits depend on the whole prefix, which it knows only through its cache."""

    def step(cache_NGK, prefixes):
        at = prefixes.length - 1
        cache_NGK = cache_NGK.at[:, at].set(prefixes.last_NK * VOCAB**at)
        code_NK = (prefixes.visible(at) * cache_NGK.reshape(len(cache_NGK), 1, -1)).sum(-1)
        return jnp.take_along_axis(table_NHV, code_NK[:, :, None], 1), cache_NGK

    inputs = len(table_NHV)
    return Decoder(step, jnp.zeros((inputs, LENGTH, lanes), int), jnp.ones(inputs, bool), lanes, LENGTH, symbols)


def log_probs(number, prefix, penalty=1.0):
    logits = TABLE_NHV[number, sum(token * VOCAB**at for at, token in enumerate(prefix))].astype(float)
    for token in set(prefix):
        logits[token] *= penalty if logits[token] < 0 else 1 / penalty
    return logits - np.log(np.exp(logits).sum())


def plain_beam_search(number, beams, alpha, best, penalty, ends):
    live, pool = [(0.0, [SYMBOLS.start])], []
    for t in range(1, LENGTH):
        sums = [(s + p, prefix, v) for s, prefix in live for v, p in enumerate(log_probs(number, prefix, penalty))]
        candidates, live = sorted(sums, reverse=True)[: 2 * beams], []
        if not candidates or (len(pool) == best and pool[-1][0] >= candidates[0][0] / (LENGTH - 1) ** alpha):
            break
        for total, prefix, token in candidates:
            if token in ends or t == LENGTH - 1:
                pool = sorted([*pool, (total / t**alpha, [*prefix, SYMBOLS.end])], reverse=True)[:best]
            else:
                live.append((total, [*prefix, token]))
            if len(live) == beams:
                break
    return pool


@pytest.mark.parametrize(
    ("beams", "alpha", "best", "penalty", "other_ends"),
    [(2, 1.0, 1, 1.0, ()), (3, 0.0, 3, 1.0, ()), (4, 2.0, 2, 1.7, ()), (3, 0.6, 2, 1.0, (0,)), (8, 1.0, 8, 1.0, (0,))],
)
def test_beam_search_equals_one_without_a_cache(beams, alpha, best, penalty, other_ends):
    decoder = toy(beams, Symbols(1, 2, 0, other_ends))
    ids_NKG, score_NK = jax.device_get(jax.jit(lambda: beam_search(decoder, Shaping(penalty), alpha, best))())
    for number in range(INPUTS):
        scores, sequences = zip(*plain_beam_search(number, beams, alpha, best, penalty, (2, *other_ends)), strict=True)
        assert ids_NKG[number].tolist() == [ids + [0] * (LENGTH - len(ids)) for ids in sequences]
        np.testing.assert_allclose(score_NK[number], scores, rtol=1e-4, atol=1e-5)


def test_beam_search_takes_no_step_after_the_answer_is_certain():
    table_NHV, steps = np.zeros((1, VOCAB**LENGTH, VOCAB), np.float32), []
    table_NHV[:, :, SYMBOLS.end] = 20
    decoder = toy(2, table_NHV=table_NHV)

    def step(cache, prefixes):
        jax.debug.callback(steps.append, prefixes.length)
        return decoder.step(cache, prefixes)

    ids_NKG, _ = jax.device_get(beam_search(dataclasses.replace(decoder, step=step), Shaping()))
    jax.effects_barrier()
    assert ids_NKG.tolist() == [[[1, 2, 0, 0, 0]]]
    assert steps == [1]


def test_greedy_decoding_takes_the_likeliest_and_closes_what_is_cut_off():
    ids_NKG, score_NK = jax.jit(lambda: draw_sequences(toy(1), choose_greedily, Shaping(1.5)).closed(SYMBOLS))()
    cut_off = 0
    for number, (ids, score) in enumerate(zip(ids_NKG[:, 0].tolist(), score_NK[:, 0].tolist(), strict=True)):
        prefix, chosen = [1], []
        while len(prefix) < LENGTH and prefix[-1] != 2:
            chosen.append(log_probs(number, prefix, 1.5).max())
            prefix.append(log_probs(number, prefix, 1.5).argmax())
        cut_off += prefix[-1] != 2
        assert (ids, score) == ([*prefix[:-1], 2] + [0] * (LENGTH - len(prefix)), pytest.approx(np.mean(chosen), 1e-4))
    assert 0 < cut_off < INPUTS


@pytest.mark.parametrize("shaping", [Shaping(), Shaping(temperature=2, top_k=3), Shaping(top_p=0.7)])
def test_samples_follow_the_shaped_distribution(shaping):
    decoder, keys = toy(40, table_NHV=TABLE_NHV[:1].repeat(200, 0)), jax.random.split(jax.random.key(0), 200)
    ids = np.asarray(
        jax.jit(functools.partial(draw_sequences, decoder, choose_at_random(keys), shaping))().ids_NKG
    ).reshape(-1, LENGTH)

    def chances(prefix):
        return np.exp(shaping.log_probs(log_probs(0, prefix), np.array(prefix), len(prefix)))

    after = {first: chances([1, first]) for first in range(VOCAB)} | {2: np.eye(VOCAB)[0]}
    for first, second in itertools.product(range(VOCAB), repeat=2):
        expected, found = chances([1])[first] * after[first][second], (ids[:, 1:3] == (first, second)).all(1).mean()
        assert abs(found - expected) <= 4 * (expected / len(ids)) ** 0.5
