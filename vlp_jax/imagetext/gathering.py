"""Padded rows made on the device, for pairs that only the device knows or that no pack lists."""

import jax
import jax.numpy as jnp

from vlp_jax.data.layout import Pack


def token_slots(pack: Pack) -> jax.Array:
    """[examples, longest caption]; real where `pack["has_tokens"]` is."""
    first_N = pack["text" if "text" in pack else "joint"]["first"]
    return jnp.where(pack["has_tokens"], first_N[:, None] + jnp.arange(pack["has_tokens"].shape[1]), 0)


def region_slots(pack: Pack) -> jax.Array:
    """[examples, most regions]; real where `pack["has_regions"]` is."""
    first_N = pack["regions"]["first"] + 1 if "regions" in pack else pack["joint"]["first"] + pack["has_tokens"].sum(1)
    real_NR = pack["has_regions"]
    return jnp.where(real_NR, first_N[:, None] + jnp.arange(real_NR.shape[1]), 0)


def paired_rows(pack: Pack, caption_B: jax.Array, image_B: jax.Array) -> Pack:
    """A `joint` stream with a row for each caption and image, which are given by their examples' numbers."""
    text, regions = (pack.get(name) or pack["joint"] for name in ("text", "regions"))
    has_token_BT, has_region_BR = pack["has_tokens"][caption_B], pack["has_regions"][image_B]
    real_BL = jnp.concatenate([has_token_BT, has_region_BR], 1)
    slot_S = jnp.concatenate([token_slots(pack)[caption_B], region_slots(pack)[image_B]], 1).ravel()
    is_region_S = jnp.concatenate([jnp.zeros_like(has_token_BT), has_region_BR], 1).ravel()
    token_S, region_S = jnp.where(is_region_S, 0, slot_S), jnp.where(is_region_S, slot_S, 0)
    return {
        **{name: text[name][token_S] for name in ("ids", "positions")},
        **{name: regions[name][region_S] for name in ("features", "geometry")},
        "is_region": is_region_S,
        "segments": real_BL.astype(jnp.int32),
        "first": jnp.arange(len(real_BL)) * real_BL.shape[1],
    }
