"""Oscar's losses: captioning by cross-entropy, the matching of pairs, and self-critical captioning."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vlp_jax.data import packing
from vlp_jax.data.packing import Pack
from vlp_jax.decoding.decoder import Shaping
from vlp_jax.decoding.strategies import choose_at_random, choose_greedily, draw_sequences, score_sequences
from vlp_jax.nn.losses import cross_entropy, masked_average, ranks_first, smoothed_kl
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.oscar.generation import CaptionGenerator
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.regiontext.objectives import classification_outcome, match_labels
from vlp_jax.train.recipe import Objective, Outcome, Proposal, Training, bound

Reward = Callable[[int, np.ndarray, Sequence[Sequence[str]]], np.ndarray]  # of a data set's images and their captions


def caption_objective(model: Oscar, smoothing: float, drop_ratio: float, drop_after: int) -> Objective:
    """Return the loss at masked slots. After `drop_after` steps, it leaves out a pack's worst `drop_ratio`."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        oscar = bound(model, params, training)
        real_M, labels_M = pack["scored"]["real"], pack["labels"]
        logits_MV = oscar.word_logits(oscar.caption_states(pack["joint"], pack["joint"]["scored"]))
        loss_M = smoothed_kl(logits_MV, labels_M, smoothing)
        right_M = ranks_first(logits_MV, labels_M)
        outcome = classification_outcome("caption", loss_M, right_M, real_M, logits_MV, labels_M)
        if training and drop_ratio:
            outcome.terms["caption"] = _without_worst(loss_M, real_M, drop_ratio, training.step > drop_after)
        return outcome

    return Objective(loss)


def _without_worst(loss_M: jax.Array, real_M: jax.Array, ratio: float, active: jax.Array) -> Average:
    """Return the mean loss without the highest `ratio` of them, but with at least one.

    The count comes from a table, since the original truncates a float64 product that float32 would round otherwise.
    """
    counts = np.arange(len(loss_M) + 1)
    count = jnp.asarray(np.maximum((counts * (1 - ratio)).astype(np.int32), counts > 0))[real_M.sum()]
    count = jnp.where(active, count, real_M.sum())
    place_M = jnp.where(real_M, jax.lax.stop_gradient(loss_M), jnp.inf).argsort().argsort()
    return Average(loss_M.sum(where=place_M < count), count)


def match_objective(model: Oscar) -> Objective:
    """Return the loss of the pair classifier: cross-entropy, or with one label the squared error."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_NC = bound(model, params, training).match_logits(pack["joint"])
        label_N = match_labels(pack)
        if logits_NC.shape[1] == 1:
            loss_N = (logits_NC[:, 0] - label_N) ** 2
            predicted_N = logits_NC[:, 0] >= 0
        else:
            loss_N = cross_entropy(logits_NC, label_N)
            predicted_N = logits_NC.argmax(1)
        return classification_outcome("match", loss_N, predicted_N == label_N, pack["real"], logits_NC, label_N)

    return Objective(loss)


def match_scores(model: Oscar, params: Params, pack: Pack, training: Training | None = None) -> jax.Array:
    """Return the log-odds of a match, which unlike its probability does not saturate; with one label, its logit."""
    logits_NC = bound(model, params, training).match_logits(pack["joint"])
    return logits_NC[:, 0] if logits_NC.shape[1] == 1 else logits_NC[:, 1] - logits_NC[:, 0]


@dataclasses.dataclass(frozen=True)
class SelfCritical:
    """Self-critical training: `propose` samples on the device, `judge` rewards on the host, and `loss` learns.

    N counts images, S the samples of each, K those and the greedy caption, and G a caption's slots.
    """

    generator: CaptionGenerator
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
        symbols = self.generator.symbols
        decoder = self.generator.decoder(params, pack, self.samples, dropout)
        drawn = draw_sequences(decoder, choose_at_random(jax.random.split(choices, len(pack["real"]))), self.shaping)
        captions = [drawn.closed(symbols).ids_NKG]
        if self.greedy_baseline:
            greedy = draw_sequences(
                self.generator.decoder(params, pack, 1), choose_greedily, Shaping(self.shaping.repetition_penalty)
            )
            captions.append(greedy.closed(symbols).ids_NKG)
        proposal = {"drawn": drawn.ids_NKG, "captions": jnp.concatenate(captions, 1)}
        return proposal | {name: pack[name] for name in ("real", "image", "dataset")}

    def judge(self, proposal: dict[str, Any]) -> Pack:
        real_N, captions_NKG = proposal["real"], proposal["captions"]
        texts = [[self.generator.text(ids) for ids in ids_KG] for ids_KG in captions_NKG[real_N].tolist()]
        reward_NK = self.reward(int(proposal["dataset"]), proposal["image"][real_N], texts)
        reward_NK = packing.pad(reward_NK.reshape(-1, captions_NKG.shape[1]), len(real_N), np.float32)
        return {"drawn": proposal["drawn"]} | self.against_baseline(reward_NK)

    def against_baseline(self, reward_NK: np.ndarray) -> Pack:
        """Return each sample's reward and what it has to beat. A greedy caption's reward is in the last column."""
        sample_NS = reward_NK[:, : self.samples]
        if self.greedy_baseline:
            return {"reward": sample_NS, "baseline": reward_NK[:, -1:].repeat(self.samples, 1)}
        return {"reward": sample_NS, "baseline": (sample_NS.sum(1, keepdims=True) - sample_NS) / (self.samples - 1)}

    def loss(self, params: Params, pack: Pack, training: Training | None) -> Outcome:
        """Score the sampled captions again, in one pass and with gradients."""
        symbols = self.generator.symbols
        ids_NSG = pack["judged"]["drawn"]
        logits_NSTV = self.generator.all_logits(params, pack, ids_NSG, training.key if training else None)
        drawn = score_sequences(logits_NSTV, ids_NSG, self.shaping, symbols)
        outcome = policy_outcome(drawn.log_prob_NK if self.summed else drawn.closed(symbols).score_NK, pack)
        return outcome._replace(
            metrics=outcome.metrics | {"length": masked_average(drawn.count_NK.mean(1), pack["real"])}
        )


def policy_outcome(log_prob_NS: jax.Array, pack: Pack) -> Outcome:
    """Return the policy gradient's loss, which favours the samples that beat their baseline."""
    judged, real_N = pack["judged"], pack["real"]
    loss_NS = -log_prob_NS * (judged["reward"] - judged["baseline"])
    metrics = {name: masked_average(judged[name].mean(1), real_N) for name in ("reward", "baseline")}
    outputs = {"real": real_N, "log_probs": log_prob_NS, "rewards": judged["reward"]}
    return Outcome({"scst": masked_average(loss_NS.mean(1), real_N)}, metrics, outputs)
