import functools
from typing import NamedTuple

import pytest

from tests.conftest import WORDS
from tests.made_up_clip import write_siglip
from tests.made_up_encoders import byte_level, encoder_folder, saved


class Pretrained(NamedTuple):
    model: str
    data: str


@pytest.fixture(scope="session")
def pretrained(tiny_model, tiny_config, make_pictures, tmp_path_factory):
    """Makes a tiny model of a family with random weights, and names a data set that it reads."""
    recipes = {
        "uniter": ("uniter_retrieval", {"model.layers": 2}),
        "oscar": ("oscar_retrieval", {"model.standardise_features": True}),
        "lightningdot": ("retrieval", {"model.shortcut": True}),
        "clip": ("clip", {}),
        "clip4mc": ("clip4mc", {}),
        "mabsa": ("mabsa_finetune", {}),
    }

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "siglip":  # as the hub has it
            return Pretrained(str(write_siglip(folder / "model")), make_pictures())
        if family == "roberta":
            tokenizer = saved(byte_level([" ".join(WORDS)] * 2), folder / "tokenizer")
            return Pretrained(str(encoder_folder(folder / "model", tokenizer, "roberta")), make("uniter").data)
        recipe, overrides = recipes[family]
        return Pretrained(tiny_model(recipe, overrides), tiny_config(overrides, recipe)["data.path"])

    return make
