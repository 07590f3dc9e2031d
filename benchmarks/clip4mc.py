"""The `clip4mc` and `clip4mc_reward` cases: ViT-B/16 on 16 frames of 160 x 256, with random weights."""

import itertools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.alternation import Case, Turn
from benchmarks.baseline import Batch, Call
from benchmarks.flops import clip_flops
from benchmarks.ours import BaseModel
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, step_repeats
from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.frames import USUAL_FRAMES, USUAL_SIZE, Frames, frame_info
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.packing import pad
from vlp_jax.data.tokenizers.clip_pairs import CLIP_PIECES, clip_pairs_from_merges
from vlp_jax.recipes.clip4mc.predictor import Clip4mcModel
from vlp_jax.weights.folder import Model

_CLIPS = _ENVIRONMENTS = 4
_PROMPTS, _REWARD_STEPS, _TRAINED_BLOCKS = 32, 4, 2
_PIECES = (10, 36)  # of a transcript, without its two marks


class Clip4mc(TrainingCase):
    """Only our time includes the crop, which the original leaves to its loaders."""

    unit, baseline_model = "clips", "Clip4mc"

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.ours = Trainer(_model(trial))
        (self._name,), self._config = self.ours.mix, self.ours.base.recipe.model.config

    def our_turn(self, number: int) -> Turn:
        seconds, _ = self.ours.step(self._name, number)
        lengths, trained = self._pack(number)["ids"].argmax(1) + 1, min(self.trial.layers, _TRAINED_BLOCKS)
        return Turn(seconds / _CLIPS, clip_flops(self._config, lengths, trained) / seconds)

    def their_turn(self, number: int) -> list[Call]:
        return [Call(self._name, [self._batch(number)], 1 / _CLIPS, step_repeats())]

    def fills(self) -> dict[str, float]:
        config, ids = self._config, np.array([self._pack(number)["ids"] for number in range(self.trial.rounds)])
        image, text = config.frames * (1 + config.grid[0] * config.grid[1]), float((ids.argmax(2) + 1).mean())
        return {
            "fill": (image + text) / (image + ids.shape[2]),
            "baseline_fill": (image + text) / (image + config.positions),
        }

    def _pack(self, number: int) -> Any:
        return self.ours.tasks[self._name].load(self.ours.epochs[self._name][number], np.random.default_rng(number))

    def _batch(self, number: int) -> Batch:
        pack = self._pack(number)
        batch = {"video": _normalised(pack["frames"]), "text": pad(pack["ids"].T, self._config.positions, np.int64).T}
        return batch | {"size": pack["entity_size"][:, None], "uniform": pack["swap_draw"].T}


class Clip4mcReward(Case):
    """A step is one of all environments."""

    unit, baseline_model = "steps", "Clip4mc"

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        base, rng = _model(trial), np.random.default_rng(0)
        prompts = [_text(rng) for _ in range(_PROMPTS)]
        weights: Any = jax.device_get(base.params)
        self._reward = Clip4mcModel("the benchmark", Model(base.card, weights)).reward(prompts[0], prompts[1:])
        self._ids = np.array([pad(row, 77, np.int64) for row in base.recipe.tokenizer.encode(prompts, 77)])
        self._frames_ETHWC = rng.integers(256, size=(_ENVIRONMENTS, USUAL_FRAMES, *USUAL_SIZE, 3), dtype=np.uint8)

    def prepare(self) -> None:
        self.our_turn(0)

    def our_turn(self, number: int) -> Turn:
        began = time.perf_counter()
        for step in range(_REWARD_STEPS):
            self._reward.step(self._frames_ETHWC[:, step])
        return Turn((time.perf_counter() - began) / _REWARD_STEPS)

    def their_turn(self, number: int) -> list[Call]:
        video = _normalised(self._frames_ETHWC)
        steps = [{"video": video[:, step, None]} for step in range(_REWARD_STEPS)]
        cached = [Call("cached", [batch], 1 / _REWARD_STEPS, variant="cached") for batch in steps]
        return [Call("whole", [{"video": video, "text": self._ids}]), *cached]

    def their_warm_up(self) -> list[Call]:
        return self.their_turn(0)[:2]


def _model(trial: Trial) -> BaseModel:
    frozen = dict.fromkeys(("video_freeze_layer", "text_freeze_layer"), 1 + max(0, trial.layers - _TRAINED_BLOCKS))
    return trial.model("clip4mc", *write_data(trial.scratch), examples_per_pack=_CLIPS, **frozen)


def write_data(scratch: Path, pieces: int = 0) -> tuple[Path, Path]:
    """Random clips, and a made-up vocabulary of CLIP's size in which each letter is a piece.

    Unless `pieces` gives the transcripts' length, it is drawn.
    """
    rng = np.random.default_rng(0)
    symbols = clip_pairs_from_merges([], "").vocab[:256]
    clip_pairs_from_merges(list(itertools.islice(itertools.product(symbols, symbols), CLIP_PIECES - 514)), "").save(
        scratch / "vocab"
    )
    pixels = (rng.integers(256, size=(USUAL_FRAMES, *USUAL_SIZE, 3), dtype=np.uint8) for _ in range(16 * _CLIPS))
    clips = [stored_clip(f"{i}", Frames(one, 16.0, 0.01), {f"{i}": _text(rng, pieces)}) for i, one in enumerate(pixels)]
    kind_named("clips").write(scratch / "data", frame_info(USUAL_FRAMES, USUAL_SIZE), {"train": clips})
    return scratch / "data", scratch / "vocab"


def _text(rng: np.random.Generator, pieces: int = 0) -> str:
    return " ".join(rng.choice(list("abcdefgh"), pieces or rng.integers(*_PIECES)))


def _normalised(frames_BTHWC: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(frames_BTHWC, -1, 2), np.float32) / 64 - 2
