"""Eager PyTorch baseline models that follow the structure of the reference implementations."""
