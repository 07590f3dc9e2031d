"""Marks the cases of a costly test of which CI runs only a share each time."""

import pytest


def in_turn(cases, *, always=()):
    """Return the cases as parameters. Those that are not in `always` are marked `exhaustive`."""
    return [_parameter(case, [] if case in always else [pytest.mark.exhaustive]) for case in cases]


def _parameter(case, marks):
    return pytest.param(*case, marks=marks) if isinstance(case, tuple) else pytest.param(case, marks=marks)
