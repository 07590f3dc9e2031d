"""The earlier home of some names of tasks.py."""

from vlp_jax.recipes.oscar.tasks import CAPTION, QUERY, TAG, CaptionView, ContextView, Lengths, MatchView, QueriedView

__all__ = ["CAPTION", "QUERY", "TAG", "CaptionView", "ContextView", "Lengths", "MatchView", "QueriedView"]
