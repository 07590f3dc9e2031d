import pytest


def exhaustive(*cases):
    """Parameters that only `make test-all` runs."""
    marks = [pytest.mark.slow, pytest.mark.exhaustive]
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks) for case in cases]
