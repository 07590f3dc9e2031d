"""Oscar's visual question answering. Presets: demo (the default), small, base, base_gqa and large."""

from ml_collections import ConfigDict

from vlp_jax.data.questions.demo import QUESTIONS
from vlp_jax.recipes.oscar.settings import OscarVqaSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """A tiny model from scratch on questions about synthetic shapes: no network and no files."""
    config.data.path = QUESTIONS
    config.model.update(width=64, layers=2, heads=4, ffn_width=128, init_std=0.1, dropout=0.0)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.update(examples_per_pack=32, steps=500, log_every=100, eval_every=250, checkpoint_every=250)


def small(config: ConfigDict) -> None:
    """Real pictures on a laptop: a sentence encoder learns to read them, and stored examples vote beside it."""
    config.init = "auto"
    config.model.read_cells = False
    config.model.update(layers=2, standardise_features=True, max_seq_length=50)
    config.exemplars.share = 0.9
    config.optimizer.update(learning_rate=2e-4, warmup_fraction=0.1, clip_norm=2.0)
    config.update(pooling_block=True, head_lr_scale=5.0)
    config.update(examples_per_pack=32, epochs=8, min_steps=100, eval_every_epochs=2)
    config.best.update(from_start=True, patience_fraction=0.5)
    config.keep.last = 1


def base(config: ConfigDict) -> None:
    """The published VQA v2 command of Oscar and VinVL, on 8 GPUs. It starts from a pre-trained Oscar: set init."""
    config.init = "google-bert/bert-base-uncased"
    config.data.workers = 4
    config.model.update(max_seq_length=128, dropout=0.3, attention_dropout=0.1)
    config.optimizer.update(learning_rate=5e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.05, clip_norm=1.0)
    config.optimizer.pack_mean_divisor = config.packs_per_step = 8
    config.update(loss="bce", seed=88, epochs=25, examples_per_pack=32, log_every=100, eval_every=4000)


def base_gqa(config: ConfigDict) -> None:
    """The published GQA command, on 8 GPUs. It starts from a pre-trained Oscar: set init."""
    base(config)
    config.model.max_seq_length, config.data.max_bb = 165, 45
    config.update(loss="softmax", epochs=5, examples_per_pack=48)


def large(config: ConfigDict) -> None:
    """The published VQA v2 command for the large model, on 8 GPUs. It starts from a pre-trained one: set init."""
    base(config)
    config.init = "google-bert/bert-large-uncased"
    config.model.update(width=1024, layers=24, heads=16, ffn_width=4096)
    config.optimizer.learning_rate, config.examples_per_pack = 3e-5, 24


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(OscarVqaSettings, "oscar_vqa", preset, demo, small, base, base_gqa, large)
