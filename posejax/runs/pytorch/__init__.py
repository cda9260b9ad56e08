"""Conversion of PyTorch weights."""
