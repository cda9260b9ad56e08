"""Pose errors, evaluation protocols and report generation."""
