"""Tracking of several objects through an RGB-D sequence."""
