"""A scanline rasterizer with a depth buffer and static shapes.

Triangles are expanded to row spans and spans to pixels, one fixed-size chunk at a time. The cost is proportional to
the covered area, so both 30,000 small faces and 12 large faces are fast. For a small image, an accelerator tests all
pairs of faces and pixels instead, which needs no loop.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.cameras import back_project, create_pixel_grid, project_points
from posejax.geometry.numerics import apply_matrix, normalize_vectors, sum_unrolled
from posejax.geometry.platforms import materialize_array
from posejax.geometry.transforms import invert_pose, transform_points
from posejax.types import AnyArray, Pose

NEAR_PLANE = 1e-3  # In meters. Faces with a vertex at a smaller depth are culled.
_MAX_DENSE_TEST_COUNT = 1 << 26  # faces times pixels, up to which an accelerator tests every pair

Buffers = tuple[Array, Array]  # Flattened inverse depth and face index.


class Rendering(NamedTuple):
    """Images of one posed mesh. All are zero at background pixels."""

    depth: Array  # [H, W] in meters
    coordinates: Array  # [H, W, 3] in the object frame
    mask: Array  # [H, W] bool
    color: Array  # [H, W, 3] in [0, 1]


class Texture(NamedTuple):
    """The texture image of a mesh."""

    uv: AnyArray  # [V, 2], as in `Mesh`
    image: AnyArray  # [H, W, 3] uint8
    is_enabled: AnyArray = True  # False selects the vertex colors, so that a batch can hold both kinds of mesh.


def _sample_texture(image: Array, uv: Array) -> Array:
    """Return the colors [..., 3] in [0, 1] of the texels of `image` that contain `uv` [..., 2]."""
    height, width = image.shape[:2]
    rows, columns = jnp.floor(-uv[..., 1] * height).astype(int), jnp.floor(uv[..., 0] * width).astype(int)
    return image.reshape(-1, 3)[materialize_array(rows % height * width + columns % width)] / 255


def _iterate_segments(
    lengths: Array, update_buffers: Callable[[Buffers, Array, Array, Array], Buffers], buffers: Buffers, chunk_size: int
) -> Buffers:
    """Iterate over the elements of a ragged array with segment `lengths`, `chunk_size` elements at a time.

    Call `update_buffers(buffers, segment_indices, offsets, is_valid)` per chunk. `offsets` are within the segments.
    """
    ends, capacity = jnp.cumsum(lengths), len(lengths) + chunk_size
    # With empty segments removed, a chunk spans no more than `chunk_size` segments.
    compact_indices = jnp.where(lengths > 0, jnp.cumsum(lengths > 0) - 1, capacity)
    segment_indices = jnp.zeros(capacity, jnp.int32).at[compact_indices].set(jnp.arange(len(lengths)), mode="drop")
    starts = jnp.full(capacity, ends[-1] + 2 * chunk_size).at[compact_indices].set(ends - lengths, mode="drop")

    def process_chunk(carry: tuple[Array, Array, Buffers]) -> tuple[Array, Array, Buffers]:
        chunk_start, first_segment, buffers = carry
        boundaries = jax.lax.dynamic_slice_in_dim(starts, first_segment + 1, chunk_size) - chunk_start
        segments = first_segment + jnp.cumsum(jnp.zeros(chunk_size, jnp.int32).at[boundaries].set(1, mode="drop"))
        elements = chunk_start + jnp.arange(chunk_size)
        return (
            chunk_start + chunk_size,
            segments[-1],
            update_buffers(buffers, segment_indices[segments], elements - starts[segments], elements < ends[-1]),
        )

    initial_carry = jnp.int32(0), jnp.int32(0), buffers
    return jax.lax.while_loop(lambda carry: carry[0] < ends[-1], process_chunk, initial_carry)[2]


def _compute_pixel_range(lower_bound: Array, upper_bound: Array, size: int) -> tuple[Array, Array]:
    """Return the first integer in [`lower_bound`, `upper_bound`) clipped to [0, `size`), and the integer count."""
    start, end = (jnp.ceil(jnp.clip(bound, 0, size)).astype(jnp.int32) for bound in (lower_bound, upper_bound))
    return start, jnp.maximum(end - start, 0)


def _compute_spans(triangles: Array, rows: Array) -> tuple[Array, Array]:
    """Return the left and right intersections of `rows` [N] with `triangles` [N, 3, 3] of (x, y, 1 / z).

    Both results are [2, N]: x and 1 / z.
    """
    starts = materialize_array(triangles.transpose(2, 1, 0))
    ends = materialize_array(jnp.roll(starts, 1, axis=1))
    # Every edge is interpolated from top to bottom, so adjacent faces get identical intersections and are watertight.
    is_downward = starts[1] < ends[1]
    top, bottom = jnp.where(is_downward, starts, ends), jnp.where(is_downward, ends, starts)
    intersections = materialize_array(top + (bottom - top) * ((rows - top[1]) / (bottom[1] - top[1])))[::2]
    is_crossed = (starts[1] <= rows) != (ends[1] <= rows)
    first = jnp.where(is_crossed[0], intersections[:, 0], intersections[:, 1])
    second = jnp.where(is_crossed[2], intersections[:, 2], intersections[:, 1])
    first, second = materialize_array(first), materialize_array(second)
    left = materialize_array(jnp.where(first[0] < second[0], first, second))
    right = materialize_array(jnp.where(first[0] < second[0], second, first))
    return left, right


@jax.jit(static_argnames="shape")
def rasterise(
    vertices: Array, faces: Array, pose: Pose, intrinsics: Array, shape: tuple[int, int]
) -> tuple[Array, Array]:
    """Return the depth [H, W] and nearest face index [H, W] at every pixel center, or 0 and -1 for background.

    Back faces are not culled. `shape` is static. Faces that repeat a vertex cover no pixels, so `vertices` and `faces`
    can be zero-padded.
    """
    triangles = _project_triangles(vertices, faces, pose, intrinsics)
    # The CPU chunk size fits in the cache. An accelerator synchronizes with the host after every chunk.
    accelerator_form = partial(_rasterize_in_chunks, shape=shape, chunk_size=32768)
    if len(faces) * shape[0] * shape[1] <= _MAX_DENSE_TEST_COUNT:
        accelerator_form = partial(_rasterize_densely, shape=shape)
    inverse_depths, face_indices = jax.lax.platform_dependent(
        triangles, cpu=partial(_rasterize_in_chunks, shape=shape, chunk_size=2048), default=accelerator_form
    )
    return jnp.where(inverse_depths > 0, 1 / inverse_depths, 0).reshape(shape), face_indices.reshape(shape)


def _project_triangles(vertices: Array, faces: Array, pose: Pose, intrinsics: Array) -> Array:
    """Return (x, y, 1 / z) of each face's corners as [F, 3, 3], or NaN for a corner before the near plane."""
    camera_points = materialize_array(transform_points(pose, vertices))
    screen_points = jnp.concatenate([project_points(intrinsics, camera_points), 1 / camera_points[:, 2:]], axis=1)
    return materialize_array(jnp.where(camera_points[:, 2:] > NEAR_PLANE, screen_points, jnp.nan))[faces]


def _compute_row_ranges(triangles: Array, height: int) -> tuple[Array, Array]:
    """Return the first row and the row count of each of `triangles`."""
    y0, y1, y2 = (materialize_array(triangles[:, i, 1]) for i in range(3))
    min_y, max_y = jnp.minimum(jnp.minimum(y0, y1), y2), jnp.maximum(jnp.maximum(y0, y1), y2)
    first_rows, row_counts = _compute_pixel_range(min_y, max_y, height)
    return first_rows, jnp.where(jnp.isfinite(y0 + y1 + y2), row_counts, 0)


def _compute_column_ranges(triangles: Array, rows: Array, width: int) -> tuple[Array, Array, Array, Array]:
    """Return the first column and the column count of `triangles` in `rows`, and 1 / z there with its slope."""
    left, right = _compute_spans(triangles, rows)
    first_columns, column_counts = map(materialize_array, _compute_pixel_range(left[0], right[0], width))
    slopes = materialize_array((right[1] - left[1]) / (right[0] - left[0]))
    return first_columns, column_counts, left[1] + slopes * (first_columns - left[0]), slopes


def _rasterize_densely(triangles: Array, shape: tuple[int, int]) -> Buffers:
    """Test every pixel against every face's span in its row, in one reduction and without a loop."""
    first_rows, row_counts = _compute_row_ranges(triangles, shape[0])

    def draw_row(row: Array) -> Buffers:
        ranges = _compute_column_ranges(triangles, jnp.full(len(triangles), row), shape[1])
        first_columns, column_counts, first_inverse_depths, slopes = ranges
        column_counts = jnp.where((row >= first_rows) & (row < first_rows + row_counts), column_counts, 0)
        offsets = jnp.arange(shape[1])[:, None] - first_columns
        values = jnp.where((offsets >= 0) & (offsets < column_counts), first_inverse_depths + slopes * offsets, 0)
        inverse_depths = values.max(axis=1)
        return inverse_depths, jnp.where(inverse_depths > 0, jnp.argmax(values, axis=1), -1).astype(jnp.int32)

    return jax.tree.map(jnp.ravel, jax.vmap(draw_row)(jnp.arange(shape[0])))


def _rasterize_in_chunks(triangles: Array, shape: tuple[int, int], chunk_size: int) -> Buffers:
    height, width = shape
    first_rows, row_counts = _compute_row_ranges(triangles, height)

    def draw_spans(buffers: Buffers, face_indices: Array, row_offsets: Array, is_valid_span: Array) -> Buffers:
        rows = materialize_array(first_rows[face_indices] + row_offsets)
        ranges = _compute_column_ranges(triangles[face_indices], rows, width)
        first_columns, column_counts, first_inverse_depths, slopes = ranges
        first_pixels = rows * width + first_columns

        def draw_pixels(buffers: Buffers, span_indices: Array, column_offsets: Array, is_valid: Array) -> Buffers:
            inverse_depth_buffer, face_buffer = buffers
            inverse_depths = first_inverse_depths[span_indices] + slopes[span_indices] * column_offsets
            pixels = jnp.where(is_valid, first_pixels[span_indices] + column_offsets, height * width)
            inverse_depth_buffer = inverse_depth_buffer.at[pixels].max(inverse_depths, mode="drop")
            is_visible = inverse_depths >= inverse_depth_buffer[pixels] * (1 - 1e-6)
            visible_pixels = jnp.where(is_visible, pixels, height * width)
            return inverse_depth_buffer, face_buffer.at[visible_pixels].set(face_indices[span_indices], mode="drop")

        return _iterate_segments(jnp.where(is_valid_span, column_counts, 0), draw_pixels, buffers, chunk_size)

    empty_buffers = jnp.zeros(height * width), jnp.full(height * width, -1, jnp.int32)
    return _iterate_segments(row_counts, draw_spans, empty_buffers, chunk_size)


@jax.jit(static_argnames="shape")
def render_mesh(
    vertices: Array,
    faces: Array,
    colors: Array,
    pose: Pose,
    intrinsics: Array,
    shape: tuple[int, int],
    light: AnyArray = (0.0, 0.0, -1.0),
    ambient: AnyArray = 0.5,
    texture: Texture | None = None,
) -> Rendering:
    """Render a mesh with vertex `colors` [V, 3] or a `texture`, and diffuse shading from one directional light.

    `light` points from the surface to the light, in the camera frame. `ambient` is the fraction of the brightness that
    is independent of `light`.
    """
    depth, face_indices = rasterise(vertices, faces, pose, intrinsics, shape)
    mask = face_indices >= 0
    camera_points = back_project(intrinsics, create_pixel_grid(*shape), depth)
    coordinates = transform_points(invert_pose(pose), camera_points)
    vertex_indices = faces[face_indices]
    vertex_offsets = [vertices[vertex_indices[..., i]] - coordinates for i in range(3)]
    # The area vector of the subtriangle opposite vertex i.
    areas = [jnp.cross(vertex_offsets[i - 2], vertex_offsets[i - 1]) for i in range(3)]
    object_normals = normalize_vectors(areas[0] + areas[1] + areas[2])
    barycentric_weights = [jnp.maximum(sum_unrolled(area * object_normals), 1e-20)[..., None] for area in areas]

    def interpolate_attribute(values: Array) -> AnyArray:
        return sum(values[vertex_indices[..., i]] * barycentric_weights[i] for i in range(3)) / sum(barycentric_weights)

    albedo = interpolate_attribute(colors)
    if texture is not None:
        albedo = jnp.where(
            texture.is_enabled, _sample_texture(texture.image, interpolate_attribute(texture.uv)), albedo
        )
    camera_normals = apply_matrix(pose.rotation, object_normals)
    normal_signs = -jnp.sign(sum_unrolled(camera_normals * camera_points))
    diffuse = jnp.maximum(normal_signs * sum_unrolled(camera_normals * normalize_vectors(jnp.asarray(light))), 0)
    color = albedo * (ambient + (1 - ambient) * diffuse)[..., None]
    return Rendering(depth, jnp.where(mask[..., None], coordinates, 0), mask, jnp.where(mask[..., None], color, 0))
