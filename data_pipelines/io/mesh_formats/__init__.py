"""Readers that convert each mesh format to `MeshPart`s, and the merging of parts into one `Mesh`."""

from typing import Any

import lazy_loader

trimesh: Any = lazy_loader.load("trimesh")  # Its import takes 0.4 s, and a data set's PLY files do not need it.
