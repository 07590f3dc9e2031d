"""CLIP4MC, and with loss=plain MineCLIP. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data.clips.demo import CLIPS
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic clips: no network and no files."""
    config.data.update(path=CLIPS, crop=False)
    config.model.update(width=32, layers=1, heads=2, patch_size=8, temporal_layers=1, temporal_heads=2)
    config.optimizer.update(learning_rate=4e-3, warmup_steps=50, clip_norm=1.0)
    config.update(
        examples_per_pack=32, steps=1500, log_every=250, eval_every=500, checkpoint_every=1000, final_splits=()
    )


def small(config: ConfigDict) -> None:
    """Real clips on a laptop: a temporal encoder and adapters learn, from a cache of SigLIP 2's frozen features."""
    config.update(init=DEFAULT_MODEL, video_freeze_layer=-2, text_freeze_layer=-1, cache_frozen=True)
    config.data.update(crop=False, separate_videos=True)
    config.model.update(from_mean=True, frames=4, temporal_layers=1, text_adapter_layers=2)
    config.optimizer.update(learning_rate=3e-4, warmup_fraction=0.1, decay="cosine", clip_norm=1.0)
    config.update(examples_per_pack=64, epochs=8, min_steps=40, eval_every_epochs=1, log_every=50)
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published recipe. The original has no validation split, so one is drawn from train."""
    config.update(init="openai/clip-vit-base-patch16", loss="swap", video_freeze_layer=11, text_freeze_layer=11)
    config.data.workers, config.ties = 8, "repeated"
    config.model.update(frames=16, normalisation="minecraft")
    config.optimizer.update(name="bertadam", learning_rate=1.5e-4, layer_decay=0.65, weight_decay=0.2)
    config.optimizer.update(decay="whole_cosine", warmup_fraction=0.005, whole_warmup=False, count_from_zero=True)
    config.optimizer.update(clip_norm=1.0, clip_tensor_norm=1.0)
    config.update(seed=42, epochs=40, examples_per_step=400, examples_per_pack=10, eval_every_epochs=1)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(Clip4mcSettings, "clip4mc", preset, demo, small, base)
