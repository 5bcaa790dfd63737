"""Thins out a sweep of parameters for `make test`."""

import pytest


def repeats(*cases: object) -> list[object]:
    """These cases, marked as left to `make test-long`. A tuple stands for a case with several parameters."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.repeat) for case in cases]
