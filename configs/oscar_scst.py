"""Oscar's self-critical training for CIDEr. Presets: demo (the default), small, base, vinvl and large."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.oscar.settings import ScstSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=1, heads=4, ffn_width=128, init_std=0.1, dropout=0.0, tie_weights=True)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=20)
    config.update(examples_per_pack=16, steps=600, log_every=100, eval_every=300, checkpoint_every=300)
    config.update(sc_baseline_type="sample", max_gen_length=14, final_splits=())


def small(config: ConfigDict) -> None:
    """Real photos on a laptop. It starts from oscar_caption:small."""
    config.init = "runs/oscar_caption-small@best"
    config.optimizer.update(learning_rate=5e-5, warmup_fraction=0.05, clip_norm=1.0, weight_decay=0.05)
    config.update(sc_baseline_type="sample", examples_per_pack=16)
    config.update(epochs=3, min_steps=60, eval_every_epochs=0.5, log_every=40)
    config.model.update(dropout=0.0, feature_dropout=0.5)
    config.sampling.temperature = 0.7  # Label smoothing has left a tenth of the probability to nonsense.
    config.decoding.num_beams = 16
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published COCO recipe, as the 2021 release runs it on 4 GPUs. It starts from oscar_caption:base."""
    config.init = "runs/oscar_caption-base@best"
    config.data.workers = 4
    config.optimizer.update(learning_rate=5e-6, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.05, clip_norm=1.0)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 4
    config.update(seed=88, epochs=5, examples_per_pack=16, log_every=20, eval_every=2000, checkpoint_every=2000)
    config.reward = "2021"


def vinvl(config: ConfigDict) -> None:
    """VinVL's published recipe, as run on 8 GPUs. It starts from oscar_caption:vinvl."""
    base(config)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.model.tie_weights = config.freeze_embedding = True
    config.optimizer.learning_rate = 3e-6
    config.update(init="runs/oscar_caption-vinvl@best", epochs=75)


def large(config: ConfigDict) -> None:
    """The published recipe for Oscar-large, as run on 8 GPUs. It starts from oscar_caption:large."""
    base(config)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.update(init="runs/oscar_caption-large@best", examples_per_pack=8)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(ScstSettings, "oscar_scst", preset, demo, small, base, vinvl, large)
