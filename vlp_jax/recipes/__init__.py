"""The training systems. A recipe is one folder here, one entry in `vlp_jax.catalogue`, and one config."""
