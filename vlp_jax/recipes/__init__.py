"""The training systems. A recipe is one folder here, one entry in `catalogue`, and one config."""
