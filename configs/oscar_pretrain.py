"""Oscar's pre-training on masked words and polluted texts. Presets: demo (the default), small and base."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.oscar.settings import OscarPretrainSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=2e-3, warmup_steps=50)
    config.update(examples_per_pack=64, steps=900, log_every=100, eval_every=300, checkpoint_every=300)


def small(config: ConfigDict) -> None:
    """Real photos on a laptop, from the lower blocks of a pretrained sentence encoder."""
    config.init = "auto"
    config.model.read_cells = False
    config.model.update(layers=3, standardise_features=True, max_seq_length=35, feature_dropout=0.3)
    config.model.shortcut = True  # Without it, the contrast stays at chance on so little data.
    config.optimizer.update(learning_rate=3e-4, warmup_fraction=0.05, clip_norm=1.0, freeze="*/embeddings/words")
    config.update(examples_per_pack=32, epochs=5, min_steps=300, eval_every_epochs=1, log_every=50)
    config.best.update(metric="loss", patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """VinVL's published command, with its script's batch of 1,024 on 8 GPUs."""
    config.init = "google-bert/bert-base-uncased"
    config.data.workers = 6
    config.model.max_seq_length = 35
    config.pollute_with_equal_texts = True
    config.best.metric = "loss"
    config.optimizer.update(learning_rate=5e-5, betas=(0.9, 0.999), eps=1e-8, clip_norm=10.0, count_from_zero=True)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.update(seed=42, steps=2_000_000, examples_per_pack=128, log_every=100)
    config.update(eval_every=10_000, checkpoint_every=10_000)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(OscarPretrainSettings, "oscar_pretrain", preset, demo, small, base)
