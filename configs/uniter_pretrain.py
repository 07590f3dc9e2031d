"""UNITER pre-training. Presets: demo (the default), small, base and large."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.uniter.settings import UniterPretrainSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.tasks.update(itm=6, mlm=2, mrfr=0, mrckl=1)
    config.optimizer.update(learning_rate=2e-3, warmup_steps=50)
    config.update(itm_ot_lambda=1.0, steps=900, log_every=100, eval_every=300, checkpoint_every=300)


def small(config: ConfigDict) -> None:
    """Real photos on a laptop, from the lower blocks of a pretrained sentence encoder."""
    config.init = "auto"
    config.data.max_bb = 11
    config.model.update(layers=3, shortcut=True)  # Without it, itm stays at chance on so little data.
    config.tasks.update(itm=12, mlm=2, mrfr=1, mrckl=1)
    config.optimizer.update(learning_rate=2e-4, warmup_fraction=0.05, freeze="*/embeddings/words")
    config.update(itm_ot_lambda=1.0, epochs=4, min_steps=150, eval_every_epochs=1)
    config.best.patience_fraction = 0.4
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published recipe, as run on 8 GPUs, with the task mix of COCO."""
    config.init = "google-bert/bert-base-cased"
    config.data.update(workers=4, long_captions="drop")
    config.tasks.update(itm=6, mlm=8, mrfr=4, mrckl=4)
    config.optimizer.update(learning_rate=5e-5, warmup_steps=10_000, pack_mean_divisor=8)
    config.update(seed=42, steps=200_000, log_every=100, eval_every=5000, checkpoint_every=1000)
    config.update(examples_per_pack=88, packs_per_step=6 * 8)  # 10,240 padded tokens held 88 Flickr8k pairs.


def large(config: ConfigDict) -> None:
    """The published recipe for UNITER-large, as run on 16 GPUs."""
    base(config)
    config.init = "google-bert/bert-large-cased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)
    config.optimizer.pack_mean_divisor = 16
    config.update(steps=500_000, eval_every=10_000, examples_per_pack=53, packs_per_step=4 * 16)  # of 6,144 tokens


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(UniterPretrainSettings, "uniter_pretrain", preset, demo, small, base, large)
