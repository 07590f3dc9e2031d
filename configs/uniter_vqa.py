"""UNITER fine-tuning for visual question answering. Presets: demo (the default), small, base and large."""

from ml_collections import ConfigDict

from vlp_jax.data.questions.demo import QUESTIONS
from vlp_jax.recipes.uniter.settings import UniterVqaSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on questions about synthetic shapes: no network and no files."""
    config.data.path = QUESTIONS
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=500, log_every=100, eval_every=250, checkpoint_every=250)


def small(config: ConfigDict) -> None:
    """Real pictures on a laptop: a sentence encoder learns to read them, and stored examples vote beside it."""
    config.init = "auto"
    config.data.max_bb = 1
    config.model.update(layers=2)
    config.exemplars.share = 0.9
    config.optimizer.update(learning_rate=2e-4, warmup_fraction=0.1, clip_norm=2.0)
    config.update(pooling_block=True, head_lr_scale=5.0)
    config.update(examples_per_pack=32, epochs=8, min_steps=100, eval_every_epochs=2)
    config.best.update(from_start=True, patience_fraction=0.5)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published VQA v2 recipe, as run on 4 GPUs. It starts from a pre-trained UNITER: set init."""
    config.init = "google-bert/bert-base-cased"
    config.data.update(workers=4, long_captions="drop")
    config.optimizer.update(learning_rate=8e-5, warmup_steps=600, clip_norm=2.0, pack_mean_divisor=4)
    config.update(loss="bce", head_lr_scale=10.0, seed=42, steps=6000, log_every=100, eval_every=500)
    config.update(examples_per_pack=40, packs_per_step=5 * 4)


def large(config: ConfigDict) -> None:
    """The published recipe of UNITER-large, as run on 8 GPUs. It starts from a pre-trained one: set init."""
    base(config)
    config.init = "google-bert/bert-large-cased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)
    config.optimizer.update(learning_rate=5e-5, warmup_steps=500, pack_mean_divisor=8)
    config.update(steps=5000, examples_per_pack=24, packs_per_step=4 * 8)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(UniterVqaSettings, "uniter_vqa", preset, demo, small, base, large)
