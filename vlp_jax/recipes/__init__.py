"""The training systems. A system is one folder here, one line in `vlp_jax.catalogue`, and a config for each recipe."""
