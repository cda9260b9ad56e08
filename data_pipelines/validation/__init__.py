"""Validation of labeled datasets, to detect label errors before training."""
