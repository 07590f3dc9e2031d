"""LightningDOT pre-training. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.lightningdot.settings import PretrainSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    for tower in (config.model.text, config.model.image):
        # With BERT's 0.02, a tower this narrow starts with nearly one vector for all inputs, and itm is slow to begin.
        tower.update(width=64, layers=2, heads=2, ffn_width=128, init_std=0.1)
    config.model.update(project_dim=64, score="cosine", temperature=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(steps=400, log_every=50, eval_every=200, checkpoint_every=200)


def small(config: ConfigDict) -> None:
    """Real photos on a laptop: a sentence encoder and a small image tower, which start from a fitted shortcut."""
    config.data.max_bb = 11
    config.model.text.init = "auto"
    config.model.image.layers = 1
    config.model.update(shortcut=True, score="cosine", temperature=0.04, dropout=0.0)
    config.teacher.update(model="auto", temperature=2.0, weight=1.0, imitation=30.0)
    config.tasks.update(itm=16, mlm=1, mrfr=1, mrckl=1)
    config.optimizer.update(learning_rate=1e-4, warmup_fraction=0.1, clip_norm=2.0, freeze="*/embeddings/words")
    config.update(epochs=2, min_steps=60, eval_every_epochs=0.5)
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published recipe, as run on 8 GPUs. It starts the image tower from UNITER: set model.image.init."""
    config.data.update(workers=3, long_captions="drop")
    config.teacher.mean = "element"
    config.rerank.weight = 1.0
    config.model.text.init = "google-bert/bert-base-cased"
    config.model.update(project_dim=768, score="dot", temperature=1.0)
    config.optimizer.update(learning_rate=5e-5, warmup_steps=10_000, pack_mean_divisor=8)
    config.update(seed=42, steps=300_000, log_every=100, eval_every=10_000, checkpoint_every=1000)
    config.update(examples_per_pack=88, packs_per_step=6 * 8)  # 10,240 padded tokens held 88 Flickr8k pairs.


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(PretrainSettings, "pretrain", preset, demo, small, base)
