"""What a function with a `custom_vjp` needs in order to run under `shard_map`."""

import jax


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """A gradient must vary over the same mesh axes as its input, so each input gets those of all the others."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    lacking = [tuple(frozenset().union(*own) - axes) for axes in own]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, lacking, strict=True)]
