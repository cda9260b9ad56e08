"""Pytest markers that skip tests whose optional dependencies are missing."""

from importlib.util import find_spec

import pytest

requires_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="TensorFlow has no build for this Python")
