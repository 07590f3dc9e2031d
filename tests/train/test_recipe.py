"""The defaults of the `Recipe` contract, and the common steps of starting a run."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from vlp_jax.train.recipe import ParameterRule, Recipe, layer_number
from vlp_jax.train.starting import Start, matching_weights


class Network(nn.Module):
    classes: int = 3

    @nn.compact
    def probe(self):
        x = nn.Embed(5, 4, name="embeddings")(jnp.zeros(1, int))
        for number in range(2):
            x = nn.Dense(4, name=f"layer_{number}")(x)
        return nn.Dense(4, name="pooler")(x), nn.Dense(self.classes, name="head")(x)


class Smallest(Recipe):
    unused = ("pooler/",)
    starting_model = splits = sources = evaluator = describe = None

    def __init__(self):
        self.model = Network()


def test_the_default_rule_finds_the_models_depth():
    rule = Smallest().parameter_rule
    assert rule("embeddings/embedding") == ParameterRule(decayed=True, layer=0, top=3)
    assert rule("layer_1/bias") == ParameterRule(decayed=False, layer=2, top=3)
    assert rule("head/kernel") == ParameterRule(decayed=True, layer=3, top=3)
    assert rule("pooler/kernel") == ParameterRule(decayed=True, layer=3, top=3, used=False)


def test_a_decoders_blocks_lie_on_the_encoders():
    paths = ("trunk/decoder/positions", "trunk/decoder/layer_0/ffn_in/bias", "mlm_head/bias")
    assert [layer_number(path, 4, inputs=["trunk"], blocks_below=2) for path in paths] == [0, 3, 5]


def test_a_layer_with_one_misfit_starts_afresh_as_a_whole(random_weights, messages):
    weights = random_weights(Network()) | {"head/kernel": np.zeros((4, 7)), "other/bias": np.zeros(1)}
    kept = matching_weights(Start("earlier", weights=weights), Network())
    assert weights.keys() - kept.keys() == {"head/kernel", "head/bias", "other/bias"}
    assert messages.messages == ["Starting afresh: head"]


@pytest.mark.parametrize("name", ["pretrain", "uniter_retrieval", "oscar_retrieval", "clip4mc"])
def test_the_score_does_not_depend_on_which_evaluators_were_made(tiny_recipe, name):
    untouched, _ = tiny_recipe(recipe=name)
    used, _ = tiny_recipe(recipe=name)
    for split in ("val", "test"):
        used.evaluator(split, selecting=split == "val")
    assert "score" not in vars(used)
    assert untouched.score == used.score
    assert used.score.endswith("mean_recall")
