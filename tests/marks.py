"""Which cases of a test run by default."""

import pytest


def thorough_but(values, *usual):
    """Parameters, of which all but the usual ones are marked `thorough`."""
    return [pytest.param(each, marks=[pytest.mark.thorough] * (each not in usual)) for each in values]
