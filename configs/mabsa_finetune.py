"""VLP-MABSA's fine-tuning, for the task jmasa, mate or masc. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.posts.demo import POSTS
from vlp_jax.recipes.mabsa.settings import FinetuneSettings
from vlp_jax.train.config import preset_config


def _as_published(config: ConfigDict) -> None:
    config.init = "facebook/bart-base"
    config.optimizer.update(learning_rate=7e-5, betas=(0.9, 0.999), weight_decay=0.0, clip_norm=0.0, clip_value=5.0)
    config.optimizer.update(warmup_fraction=0.1, whole_warmup=False)
    config.update(seed=66, epochs=35, examples_per_pack=16, log_every=50, eval_every_epochs=1)


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic posts: no network and no files."""
    config.data.path = POSTS
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1)
    config.model.update(dropout=0.0, pointer_dropout=0.0, pointer_mlp_dropout=0.0)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=900, log_every=100, eval_every=450, checkpoint_every=450, final_splits=())


def small(config: ConfigDict) -> None:
    """Real posts on a laptop: the published recipe in fewer epochs."""
    _as_published(config)
    config.update(epochs=10, min_steps=200, eval_every_epochs=2, checkpoint_every=0)
    config.best.patience_fraction = 0.4
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published recipe of jmasa on Twitter-2015. It starts from a pre-trained VLP-MABSA: set init."""
    _as_published(config)
    config.decoding.update(constrained=False, max_len=10)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(FinetuneSettings, "mabsa_finetune", preset, demo, small, base)
