"""Readers and writers of images, meshes, cameras and object tables."""
