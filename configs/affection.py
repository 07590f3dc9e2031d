"""The emotion and sentiment of idioms, for CALO or SLIDE. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.idioms.demo import IDIOMS
from vlp_jax.recipes.affection.settings import AffectionSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model with every part, from scratch on synthetic idioms: no network and no files."""
    config.data.path = IDIOMS
    config.model.update(variant="compose-masked-latent-idiom-with-gate")
    config.model.update(width=32, layers=1, heads=2, ffn_width=64, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=5e-3, warmup_steps=30)
    config.update(examples_per_pack=32, steps=400, log_every=50, eval_every=100)
    config.update(checkpoint_every=0, final_splits=("all",))


def small(config: ConfigDict) -> None:
    """A lexicon on a laptop: BERT with its embeddings frozen, for a few epochs. It reads no passages unless asked."""
    config.encoders.update(chinese="google-bert/bert-base-chinese", english="google-bert/bert-base-uncased")
    config.data.max_txt_len = 32
    config.optimizer.update(learning_rate=6e-5, warmup_fraction=0.1, clip_norm=1.0, eps=1e-8, freeze_below=1)
    config.update(epochs=3, eval_every_epochs=0.5, log_every=20, checkpoint_every=0)
    config.update(final_splits=("all",))
    config.best.update(metric="idiom_macro_f1", patience_fraction=0.5)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The original's recipe with 20 passages of an idiom and the masked view. Without that view, its batch is 56."""
    config.encoders.update(chinese="hfl/chinese-bert-wwm-ext", english="google-bert/bert-base-uncased")
    config.model.variant = "max-pooling-masked"
    config.data.update(max_contexts=20, workers=1)
    config.optimizer.update(learning_rate=5e-5, warmup_steps=800, clip_norm=1.0, eps=1e-8, pack_mean_divisor=1)
    config.class_weights = "original"
    config.update(seed=77, steps=10_000, examples_per_pack=32, log_every=50, eval_every=100)
    config.update(final_splits=("all",))
    config.best.patience_fraction = 0.3


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(AffectionSettings, "affection", preset, demo, small, base)
