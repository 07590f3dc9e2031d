"""Oscar's retrieval with a pair classifier. Presets: demo (the default), small, base, vinvl and large."""

from ml_collections import ConfigDict

from vlp_jax.data.demo import SHAPES
from vlp_jax.recipes.oscar.settings import MatchSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on synthetic shapes: no network and no files."""
    config.data.path = SHAPES
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=900, log_every=100, eval_every=450, checkpoint_every=450)
    config.final_splits = ()


def small(config: ConfigDict) -> None:
    """Real photos on a laptop: a fitted shortcut, and a cross-encoder that learns to correct it on hard negatives."""
    config.init = "auto"
    config.model.read_cells = False
    config.model.update(layers=3, shortcut=True, standardise_features=True, max_seq_length=50)
    config.model.dropout = 0.0
    config.teacher.update(model="auto", temperature=2.0)
    config.optimizer.update(learning_rate=1e-4, warmup_fraction=0.1, clip_norm=1.0, weight_decay=0.05)
    config.optimizer.freeze = "*/embeddings/words"
    config.update(mined_negatives=2, examples_per_pack=24, eval_shortlist=10)
    config.update(epochs=1, min_steps=100, eval_every_epochs=0.25)
    config.best.update(from_start=True, patience_fraction=0.4)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published COCO recipe, as run on 4 GPUs. Set init to a pre-trained Oscar. docs/oscar.md has its lists."""
    config.init = "google-bert/bert-base-uncased"
    config.data.workers = 4
    config.optimizer.update(learning_rate=2e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.05, clip_norm=1.0)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 4
    config.update(seed=88, epochs=30, examples_per_pack=32, log_every=20, eval_every=5000, checkpoint_every=5000)
    config.update(num_captions_per_img_train=5, num_captions_per_img_val=5, eval_split="minival", final_splits=())


def vinvl(config: ConfigDict) -> None:
    """VinVL's published recipe, as run on 8 GPUs."""
    base(config)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.examples_per_pack, config.data.max_bb, config.model.use_img_layernorm = 16, 70, True


def large(config: ConfigDict) -> None:
    """The published recipe for Oscar-large, as run on 8 GPUs. It starts from a pre-trained one: set init."""
    base(config)
    config.init = "google-bert/bert-large-uncased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.optimizer.learning_rate, config.examples_per_pack = 1e-5, 16


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(MatchSettings, "oscar_retrieval", preset, demo, small, base, vinvl, large)
