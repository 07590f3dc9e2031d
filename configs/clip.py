"""CLIP or SigLIP on captioned pictures. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.clip.settings import ClipSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny CLIP from scratch on synthetic shapes: no network and no files."""
    config.data.update(path=SHAPES, captions_per_picture=1)
    config.model.update(width=48, layers=2, heads=2, image_size=48, patch_size=16)
    config.optimizer.update(learning_rate=2e-3, warmup_steps=50, clip_norm=1.0)
    config.update(examples_per_pack=64, steps=600, log_every=100, eval_every=200)


def small(config: ConfigDict) -> None:
    """Real pictures on a laptop: SigLIP 2's upper layers learn, from a cache of the others' states."""
    config.update(init=DEFAULT_MODEL, image_freeze_layer=-3, text_freeze_layer=-2, cache_frozen=True)
    config.data.update(captions_per_picture=5, patch_share=0.25)
    config.optimizer.update(learning_rate=1.5e-4, warmup_fraction=0.1, decay="cosine", weight_decay=0.1, clip_norm=1.0)
    config.update(examples_per_pack=64, epochs=6, eval_every_epochs=1, start_share=0.25)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """Full fine-tuning of SigLIP 2, for a GPU."""
    config.update(init=DEFAULT_MODEL, loss="sigmoid")
    config.data.update(workers=8, smallest_crop=0.7)
    config.optimizer.update(learning_rate=1e-5, warmup_fraction=0.1, decay="cosine", weight_decay=0.1, clip_norm=1.0)
    config.optimizer.update(betas=(0.9, 0.95), layer_decay=0.9)
    config.update(examples_per_pack=256, epochs=10, eval_every_epochs=1)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(ClipSettings, "clip", preset, demo, small, base)
