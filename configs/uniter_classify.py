"""UNITER fine-tuning as a classifier. Presets: demo (the default), demo_pairs, small, base and base_nlvr2."""

from ml_collections import ConfigDict

from vlp_jax.data.questions.demo import LABELS, PAIRS
from vlp_jax.recipes.uniter.settings import UniterClassifySettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on statements about synthetic shapes: no network and no files."""
    config.data.path = LABELS
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=500, log_every=100, eval_every=250, checkpoint_every=250)


def demo_pairs(config: ConfigDict) -> None:
    """The same on statements about two pictures."""
    demo(config)
    config.data.path = PAIRS


def small(config: ConfigDict) -> None:
    """Real pictures on a laptop: a sentence encoder learns to read them, and stored examples vote beside it."""
    config.init = "auto"
    config.data.max_bb = 1
    config.model.update(layers=2)
    config.exemplars.share = 0.9
    config.optimizer.update(learning_rate=1e-4, warmup_fraction=0.1, clip_norm=2.0)
    config.update(pooling_block=True, head_lr_scale=5.0)
    config.update(examples_per_pack=32, epochs=4, min_steps=100, eval_every_epochs=1)
    config.best.update(from_start=True, patience_fraction=0.5)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published SNLI-VE recipe, as run on 2 GPUs. It starts from a pre-trained UNITER: set init."""
    config.init = "google-bert/bert-base-cased"
    config.data.update(workers=4, long_captions="drop")
    config.optimizer.update(learning_rate=8e-5, warmup_steps=400, clip_norm=2.0, pack_mean_divisor=2)
    config.model.head = "mlp"
    config.update(loss="bce", seed=42, steps=4000, log_every=100, eval_every=500)
    config.update(examples_per_pack=32, packs_per_step=4 * 2)


def base_nlvr2(config: ConfigDict) -> None:
    """The published NLVR2 recipe, as run on one GPU. It starts from a pre-trained UNITER: set init."""
    base(config)
    config.model.head = "paired_attention"
    config.optimizer.update(learning_rate=3e-5, warmup_steps=800, pack_mean_divisor=None)
    config.update(loss="softmax", seed=77, steps=8000, examples_per_pack=40, packs_per_step=1)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(UniterClassifySettings, "uniter_classify", preset, demo, demo_pairs, small, base, base_nlvr2)
