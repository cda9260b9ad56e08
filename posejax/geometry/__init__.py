"""Rotations, cameras, symmetries and rasterization. Functions take one example: batch them with `vmap`."""

from posejax.geometry.cameras import back_project, create_pixel_grid, project_points
from posejax.geometry.rasterizer import Rendering, Texture, rasterise, render_mesh
from posejax.geometry.symmetries import get_symmetry_transforms
from posejax.geometry.transforms import (
    compose_poses,
    convert_matrix_to_wxyz,
    convert_rotation_vector_to_matrix,
    convert_wxyz_to_matrix,
    invert_pose,
    transform_points,
)

__all__ = [
    "Rendering",
    "Texture",
    "back_project",
    "compose_poses",
    "convert_matrix_to_wxyz",
    "convert_rotation_vector_to_matrix",
    "convert_wxyz_to_matrix",
    "create_pixel_grid",
    "get_symmetry_transforms",
    "invert_pose",
    "project_points",
    "rasterise",
    "render_mesh",
    "transform_points",
]
