import dataclasses

import numpy as np
import pytest

import vlp_jax
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax import catalogue
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.prepare.grid import GridDetector
from vlp_jax.prepare.options import GridSettings
from vlp_jax.recipes.clip4mc.model import Clip4mcConfig, TemporalConfig
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.family import family_named
from vlp_jax.weights.folder import Model, save_model


@pytest.fixture(scope="session")
def texts():
    """They have several lengths, one is longer than any tiny model reads, and some need normalising."""
    odd = ["A  Dog\u2019s RED ball,\tnear a tree.", "the cat <eos> [SEP] <|endoftext|> sits near the red tree"]
    return ["a dog", "the blue cat sits under a tree", "a red dog " * 200, *odd, "a dog\uff0c the red cat \u039f\u03a3"]


@pytest.fixture(scope="session")
def dual_encoder(tiny_model, random_weights, tmp_path_factory):
    """Writes a tiny dual encoder of the named sort, and returns its folder."""

    def changed(folder, features=None, **fields):
        card = load_model(folder, catalogue.families()).card
        family = family_named(card.kind, catalogue.families())
        config = dataclasses.replace(family.config_of(card), **fields)
        card = dataclasses.replace(card, config=dataclasses.asdict(config), features=features or card.features)
        out = tmp_path_factory.mktemp("changed") / "model"
        save_model(Model(card, random_weights(family.build(config))), out)
        return str(out)

    def on_grid(write, grid, **fields):
        detector = GridDetector(str(write(tmp_path_factory.mktemp("detector"))), GridSettings(grid))
        return changed(tiny_model("retrieval"), detector.features, feature_width=detector.features.width, **fields)

    def clip4mc_on(write, **fields):
        towers = vlp_jax.load(write(tmp_path_factory.mktemp("towers")))
        config = Clip4mcConfig(**vars(towers.config), frames=5, temporal=TemporalConfig(1, 1), **fields)
        card = dataclasses.replace(towers.model.card, kind="clip4mc", config=dataclasses.asdict(config))
        out = tmp_path_factory.mktemp("clip4mc") / "model"
        save_model(Model(card, random_weights(family_named("clip4mc", catalogue.families()).build(config))), out)
        return str(out)

    def clip4mc():
        return clip4mc_on(write_clip, video_adapter=2, text_adapter=3, motion="full", over_gaps=TemporalConfig(1, 1))

    shortcut = ShortcutConfig(8, tuple(np.arange(5, 40, 2).tolist()))
    makers = {
        "clip": lambda: str(write_clip(tmp_path_factory.mktemp("clip"))),
        "siglip": lambda: str(write_siglip(tmp_path_factory.mktemp("siglip"), margin=2)),
        "lightningdot on siglip": lambda: on_grid(write_siglip, 2, shortcut=shortcut, score="cosine"),
        "lightningdot on clip": lambda: on_grid(write_clip, 3, max_regions=6, project_dim=0, score="dot"),
        "lightningdot on regions": lambda: changed(tiny_model("retrieval"), shortcut=shortcut, max_regions=6),
        "clip4mc": clip4mc,
        "clip4mc on siglip": lambda: clip4mc_on(write_siglip, text_adapter=1, motion="simple", from_mean=True),
    }
    return lambda sort: makers[sort]()
