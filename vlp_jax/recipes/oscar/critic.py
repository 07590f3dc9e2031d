"""Self-critical training: sample on the device, reward on the host, and score the samples in one pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from vlp_jax.data import layout
from vlp_jax.data.layout import Pack
from vlp_jax.decoding.decoder import Shaping
from vlp_jax.decoding.sampling import at_random, draw, likeliest, rescored
from vlp_jax.nn.losses import over
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.oscar.generation import Generator
from vlp_jax.train.recipe import Objective, Outcome, Proposal, Training

Reward = Callable[[int, np.ndarray, Sequence[Sequence[str]]], np.ndarray]  # of a data set's images and their captions


@dataclasses.dataclass(frozen=True)
class Critic:
    generator: Generator
    reward: Reward
    shaping: Shaping
    samples: int
    greedy_baseline: bool  # or else the mean of the image's other samples
    summed: bool  # A sample's log-probability is the sum over its tokens, or else their mean.

    @property
    def objective(self) -> Objective:
        return Objective(self.loss, proposal=Proposal(self.propose, self.judge))

    def propose(self, params: Params, pack: Pack, training: Training) -> Pack:
        dropout, choices = jax.random.split(training.key)
        decoder, symbols = self.generator.decoder(params, pack, self.samples, dropout), self.generator.symbols
        drawn = draw(decoder, at_random(jax.random.split(choices, len(pack["real"]))), self.shaping)
        captions = [drawn.closed(symbols).ids_NKG]
        if self.greedy_baseline:
            greedy = draw(self.generator.decoder(params, pack, 1), likeliest, Shaping(self.shaping.repetition_penalty))
            captions.append(greedy.closed(symbols).ids_NKG)
        proposal = {"drawn": drawn.ids_NKG, "captions": jax.numpy.concatenate(captions, 1)}
        return proposal | {name: pack[name] for name in ("real", "image", "dataset")}

    def judge(self, proposal: dict[str, Any]) -> Pack:
        real_N, captions_NKG = proposal["real"], proposal["captions"]
        texts = [[self.generator.text(ids) for ids in own] for own in captions_NKG[real_N].tolist()]
        reward_NK = self.reward(int(proposal["dataset"]), proposal["image"][real_N], texts)
        reward_NK = layout.pad(reward_NK.reshape(-1, captions_NKG.shape[1]), len(real_N), np.float32)
        return {"drawn": proposal["drawn"]} | self.against_baseline(reward_NK)

    def against_baseline(self, reward_NK: np.ndarray) -> Pack:
        """The last column is the greedy caption's, if there is one."""
        own_NS = reward_NK[:, : self.samples]
        if self.greedy_baseline:
            return {"reward": own_NS, "baseline": reward_NK[:, -1:].repeat(self.samples, 1)}
        return {"reward": own_NS, "baseline": (own_NS.sum(1, keepdims=True) - own_NS) / (self.samples - 1)}

    def loss(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        ids_NSG, symbols = pack["judged"]["drawn"], self.generator.symbols
        logits_NSTV = self.generator.all_logits(params, pack, ids_NSG, training.key if training else None)
        drawn = rescored(logits_NSTV, ids_NSG, self.shaping, symbols)
        outcome = policy_outcome(drawn.log_prob_NK if self.summed else drawn.closed(symbols).score_NK, pack)
        return outcome._replace(metrics=outcome.metrics | {"length": over(drawn.count_NK.mean(1), pack["real"])})


def policy_outcome(log_prob_NS: jax.Array, pack: Pack) -> Outcome:
    judged, real_N = pack["judged"], pack["real"]
    loss_NS = -log_prob_NS * (judged["reward"] - judged["baseline"])
    metrics = {name: over(judged[name].mean(1), real_N) for name in ("reward", "baseline")}
    outputs = {"real": real_N, "log_probs": log_prob_NS, "rewards": judged["reward"]}
    return Outcome({"scst": over(loss_NS.mean(1), real_N)}, metrics, outputs)
