"""The earlier home of some names of objectives.py."""

from vlp_jax.recipes.oscar.objectives import Critic, policy_outcome

__all__ = ["Critic", "policy_outcome"]
