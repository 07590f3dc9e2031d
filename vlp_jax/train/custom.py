"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.custom_recipe import CustomRecipe
from vlp_jax.train.custom_recipe import CustomConfig
from vlp_jax.train.custom_recipe import CUSTOM
