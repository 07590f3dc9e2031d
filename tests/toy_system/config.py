"""The toy's config. A shipped system's would be configs/first_colour.py."""

from ml_collections import ConfigDict

from tests.toy_system.settings import FirstColourSettings
from vlp_jax.train.config import preset_config


def demo(config: ConfigDict) -> None:
    """Learns the captions of the synthetic shapes in seconds."""
    config.data.path = "demo:shapes"
    config.optimizer.learning_rate = 0.05
    config.update(steps=200, log_every=20, examples_per_pack=32)


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(FirstColourSettings, "first_colour", preset, demo)
