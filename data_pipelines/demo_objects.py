"""Procedurally generated objects and frames for the demo and for experiments."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from posejax.geometry.meshes import compute_diameter
from posejax.inputs.scenes import render_scene
from posejax.types import Frame, Instance, Mesh, ObjectModel, Pose

IMAGE_SHAPE = (240, 320)
INTRINSICS = np.array([[400.0, 0, 159.5], [0, 400, 119.5], [0, 0, 1]])

_SPHERE = trimesh.creation.icosphere(2)
_BOX = trimesh.creation.box((2, 2, 2))
_CYLINDER = trimesh.creation.cylinder(1, 2, sections=32)
_YELLOW, _ORANGE, _BLACK, _BLUE, _WHITE = (
    (1, 0.8, 0.1),
    (1, 0.4, 0.05),
    (0.1, 0.1, 0.1),
    (0.15, 0.4, 0.9),
    (0.9, 0.9, 0.9),
)

# A part is (primitive, half extents in mm, center in mm, rotation about y in degrees, RGB color).
_Part = tuple[trimesh.Trimesh, tuple[float, ...], tuple[float, ...], float, tuple[float, ...]]
_DUCK_PARTS: list[_Part] = [
    (_SPHERE, (46, 32, 27), (0, 0, 0), 0, _YELLOW),
    (_SPHERE, (22, 21, 22), (27, 0, 36), 0, _YELLOW),
    (_SPHERE, (16, 12, 4), (51, 0, 32), 10, _ORANGE),
    (_SPHERE, (22, 13, 8), (-42, 0, 15), 40, _YELLOW),
    *((_SPHERE, (26, 8, 13), (-5, sign * 29, 5), 15, _ORANGE) for sign in (-1, 1)),
    *((_SPHERE, (4, 4, 4), (41, sign * 11, 44), 0, _BLACK) for sign in (-1, 1)),
]
_BRACKET_PARTS: list[_Part] = [
    (_BOX, (48, 28, 8), (0, 0, 0), 0, _BLUE),
    (_BOX, (8, 28, 28), (-40, 0, 36), 0, _WHITE),
    (_CYLINDER, (11, 11, 16), (22, 10, 24), 0, _ORANGE),
]
_SPOOL_PARTS: list[_Part] = [
    (_CYLINDER, (38, 38, 6), (0, 0, -30), 0, _WHITE),
    (_CYLINDER, (22, 22, 24), (0, 0, 0), 0, _BLUE),
    (_CYLINDER, (30, 30, 6), (0, 0, 30), 0, _ORANGE),
]


def _assemble_mesh(parts: list[_Part]) -> Mesh:
    vertices: list[np.ndarray] = []
    faces, colors = [], []
    for primitive, half_extents, center, angle_degrees, color in parts:
        faces.append(primitive.faces + sum(map(len, vertices)))
        rotation = Rotation.from_euler("y", angle_degrees, degrees=True)
        vertices.append(rotation.apply(primitive.vertices * half_extents) + center)
        colors.append(np.tile(color, (len(primitive.vertices), 1)))
    return Mesh(np.vstack(vertices) / 1000, np.vstack(faces).astype(np.int32), np.vstack(colors).astype(np.float32))


def create_demo_objects() -> dict[int, ObjectModel]:
    """Return the object table of a duck, a bracket and a spool. The spool is rotationally symmetric about z."""
    duck, bracket, spool = map(_assemble_mesh, (_DUCK_PARTS, _BRACKET_PARTS, _SPOOL_PARTS))
    symmetries = np.array([[[0.0, 0, 1], [0, 0, 0]]])
    return {
        1: ObjectModel(1, "duck", duck, duck, compute_diameter(duck.vertices)),
        2: ObjectModel(2, "bracket", bracket, bracket, compute_diameter(bracket.vertices)),
        3: ObjectModel(
            3, "spool", spool, spool, compute_diameter(spool.vertices), True, continuous_symmetries=symmetries
        ),
    }


_render_scene = jax.jit(render_scene, static_argnames="shape")


def render_demo_frames(objects: dict[int, ObjectModel], frame_count: int, seed: int) -> Iterator[Frame]:
    """Yield `frame_count` labeled tabletop frames of `objects`. The other demo objects are unlabeled distractors."""
    scene_objects = create_demo_objects() | objects
    meshes = jax.device_put(
        [(model.mesh.vertices, model.mesh.faces, model.mesh.colors) for model in scene_objects.values()]
    )
    for image_id, key in enumerate(jax.random.split(jax.random.key(seed), frame_count)):
        scene = jax.device_get(_render_scene(key, meshes, 0.13, INTRINSICS, IMAGE_SHAPE))
        instances = tuple(
            Instance(
                object_id=object_id,
                pose=Pose(scene.poses.rotation[index].astype(float), scene.poses.translation[index].astype(float)),
                visible_fraction=float(scene.visible_fractions[index]),
                read_mask=partial(np.asarray, scene.masks[index]),
            )
            for index, object_id in enumerate(scene_objects)
            if object_id in objects
        )
        yield Frame(
            0,
            image_id,
            INTRINSICS,
            instances,
            partial(np.asarray, scene.rgb),
            partial(np.asarray, scene.depth),
        )
