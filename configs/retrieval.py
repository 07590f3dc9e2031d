"""LightningDOT fine-tuning for retrieval. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.lightningdot.settings import RetrievalSettings
from vlp_jax.train.config import preset_config


def _as_published(config: ConfigDict) -> None:
    config.optimizer.update(betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, clip_norm=2.0)
    config.optimizer.update(warmup_fraction=0.1, count_from_zero=True)
    config.update(negatives="step", eval_every_epochs=1)


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes, with hard negatives: no network and no files."""
    _as_published(config)
    config.data.path = SHAPES
    for tower in (config.model.text, config.model.image):
        tower.update(width=64, layers=2, heads=2, ffn_width=128, init_std=0.1)
    config.model.update(project_dim=64, score="cosine", temperature=0.1, dropout=0.0)
    config.optimizer.learning_rate = 1e-3
    config.update(hard_negatives=1, epochs=3, log_every=50)


def small(config: ConfigDict) -> None:
    """Real photos on a laptop, taught by the model that made their regions. It may start from pretrain:small."""
    _as_published(config)
    config.data.max_bb = 11
    config.model.text.init = "auto"
    config.model.image.layers = 1
    config.model.update(shortcut=True, score="cosine", temperature=0.04, dropout=0.0)
    config.teacher.update(model="auto", temperature=2.0, weight=1.0, imitation=30.0)
    config.optimizer.update(learning_rate=1.5e-4, freeze="*/embeddings/words")
    config.update(epochs=5, min_steps=100)
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published Flickr30k recipe; COCO takes 20 epochs. It starts from a pre-trained LightningDOT: set init."""
    _as_published(config)
    config.data.update(workers=2, long_captions="drop")
    config.teacher.mean = "element"
    config.rerank.weight = 1.0
    config.model.text.init = "google-bert/bert-base-cased"
    config.optimizer.learning_rate = 2e-5
    config.update(seed=42, epochs=15, examples_per_pack=64, log_every=100)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(RetrievalSettings, "retrieval", preset, demo, small, base)
