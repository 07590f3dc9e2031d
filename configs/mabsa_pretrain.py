"""VLP-MABSA's pre-training. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.posts.demo import POSTS
from vlp_jax.recipes.mabsa.settings import PretrainSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic posts: no network and no files."""
    config.data.path = POSTS
    config.model.update(width=64, layers=1, heads=4, ffn_width=128, init_std=0.1)
    config.model.update(dropout=0.0, pointer_dropout=0.0, pointer_mlp_dropout=0.0)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=1000, log_every=250, eval_every=500, checkpoint_every=500)
    config.final_splits = ()


def small(config: ConfigDict) -> None:
    """Real posts on a laptop."""
    config.init = "facebook/bart-base"
    config.optimizer.update(learning_rate=5e-5, warmup_steps=6, betas=(0.9, 0.999), weight_decay=0.0, clip_norm=1.0)
    config.update(examples_per_pack=8, epochs=0.5, min_steps=60, eval_every_epochs=0.125)
    config.update(log_every=15, checkpoint_every=0)
    config.best.patience_fraction = 0.4
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published recipe on MVSA-Multi."""
    config.init = "facebook/bart-base"
    config.data.update(workers=4, held_out=0.02)
    config.optimizer.update(learning_rate=1e-5, decay="constant", betas=(0.9, 0.999), weight_decay=0.0, clip_norm=0.0)
    config.update(seed=42, epochs=41, examples_per_pack=32, log_every=100, eval_every_epochs=1, checkpoint_every=5000)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(PretrainSettings, "mabsa_pretrain", preset, demo, small, base)
