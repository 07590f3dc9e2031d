"""UNITER fine-tuning for retrieval. Presets: demo (the default), small, base, base_hard and large."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.uniter.settings import UniterRetrievalSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=900, log_every=100, eval_every=450, checkpoint_every=450)
    config.final_splits = ()


def small(config: ConfigDict) -> None:
    """Real photos on a laptop: a fitted shortcut, and a cross-encoder that learns to correct it on hard negatives."""
    config.init = "auto"
    config.data.max_bb = 11
    config.model.update(layers=3, shortcut=True, dropout=0.0)
    config.teacher.update(model="auto", temperature=2.0)
    config.optimizer.update(learning_rate=1e-4, warmup_fraction=0.1, clip_norm=2.0, freeze="*/embeddings/words")
    config.update(mined_negatives=2, examples_per_pack=24, eval_shortlist=10)
    config.update(epochs=1, min_steps=100, eval_every_epochs=0.25)
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published Flickr30k recipe, as run on 8 GPUs. It starts from a pre-trained UNITER: set init."""
    config.init = "google-bert/bert-base-cased"
    config.data.update(workers=4, long_captions="drop")
    config.optimizer.update(learning_rate=5e-5, warmup_steps=2000, clip_norm=2.0, pack_mean_divisor=8)
    config.update(seed=42, steps=20_000, log_every=100, eval_every=2000, examples_per_pack=40, packs_per_step=4 * 8)


def base_hard(config: ConfigDict) -> None:
    """The published recipe with hard negatives, as run on 16 GPUs: 128 pairs a step, and the sum of both directions."""
    base(config)
    config.optimizer.update(warmup_steps=500, pack_mean_divisor=32)
    config.update(negative_size=399, hard_neg_size=31, examples_per_pack=2, packs_per_step=64)
    config.update(steps=5000, eval_every=500, checkpoint_every=500)


def large(config: ConfigDict) -> None:
    """The recipe of `base` at UNITER-large's size. It starts from a pre-trained one: set init."""
    base(config)
    config.init = "google-bert/bert-large-cased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(UniterRetrievalSettings, "uniter_retrieval", preset, demo, small, base, base_hard, large)
