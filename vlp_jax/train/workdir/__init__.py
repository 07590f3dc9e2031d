"""A run's folder: which files it holds, who may use it, and its logs and scores."""


# Old names, until their importers are updated.
def require_usable(*arguments):  # type: ignore[no-untyped-def]
    from vlp_jax.train.workdir import ownership

    ownership.require_usable(*arguments)
