"""Oscar's captioning by cross-entropy. Presets: demo (the default), small, base, vinvl and large."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.oscar.settings import CaptionSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0, tie_weights=True)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=600, log_every=100, eval_every=300, checkpoint_every=300)
    config.update(score_every_token=True, final_splits=())


def small(config: ConfigDict) -> None:
    """Real photos on a laptop."""
    config.init = "auto"
    config.model.read_cells = False  # On validation, they added nothing to the whole picture and the tags.
    config.model.update(layers=3, tie_weights=True, trim_vocabulary=True, standardise_features=True)
    config.model.update(max_seq_length=50, max_seq_a_length=34, feature_dropout=0.3)
    config.model.update(no_repeat_ngram_size=2, tag_bonus=1.0, rescoring_weight=3.0)
    config.optimizer.update(learning_rate=6e-4, warmup_steps=60, clip_norm=1.0, weight_decay=0.05)
    config.update(score_every_token=True, label_smoothing=0.1)
    config.update(examples_per_pack=32, epochs=4, min_steps=300, eval_every_epochs=1, log_every=50)
    config.best.patience_fraction = 0.4
    config.keep.last = 1
    config.decoding.num_beams = 16


def base(config: ConfigDict) -> None:
    """The published COCO recipe, as run on 4 GPUs. It starts from a pre-trained Oscar: set init."""
    config.init = "google-bert/bert-base-uncased"
    config.data.workers = 4
    config.spacing = "original"
    config.optimizer.update(learning_rate=3e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.05, clip_norm=1.0)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 4
    config.update(seed=88, epochs=30, examples_per_pack=64, log_every=20, eval_every=5000, checkpoint_every=5000)


def vinvl(config: ConfigDict) -> None:
    """VinVL's published recipe, as run on 8 GPUs."""
    base(config)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.model.tie_weights = config.freeze_embedding = True
    config.update(epochs=60, label_smoothing=0.1, drop_worst_ratio=0.2, drop_worst_after=20_000)


def large(config: ConfigDict) -> None:
    """The published recipe for Oscar-large, as run on 8 GPUs. It starts from a pre-trained one: set init."""
    base(config)
    config.init = "google-bert/bert-large-uncased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.optimizer.learning_rate, config.examples_per_pack = 1e-5, 32


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(CaptionSettings, "oscar_caption", preset, demo, small, base, vinvl, large)
