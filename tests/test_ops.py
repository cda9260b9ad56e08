"""Tests of point cloud searches, convolutions, pooling and random sampling."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial import KDTree

from posejax import geometry, ops
from posejax.evaluation import errors
from posejax.ops import noise
from posejax.ops.convolutions import apply_max_pool, convolve_transposed
from posejax.types import Pose

pytestmark = pytest.mark.usefixtures("full_precision")
LAYOUT = ("NHWC", "HWIO", "NHWC")
CLOUDS = np.random.default_rng(0).normal([0, 0, 1], 0.03, (3, 200, 3)).astype(np.float32)


def test_farthest_point_sample_maximizes_distance_to_previous_samples():
    batch_indices = jax.vmap(lambda cloud: ops.farthest_point_sample(cloud, 20))(CLOUDS)
    for cloud, indices in zip(CLOUDS, np.asarray(batch_indices)):
        assert indices.tolist() == [0] + [KDTree(cloud[indices[:n]]).query(cloud)[0].argmax() for n in range(1, 20)]


@pytest.mark.parametrize("nearest", [True, False])
def test_ball_query_matches_kd_tree(nearest):
    batch_indices = jax.jit(jax.vmap(lambda cloud: ops.ball_query(cloud[:30], cloud, 0.02, 8, nearest)))(CLOUDS)
    for cloud, cloud_indices in zip(CLOUDS, np.asarray(batch_indices)):
        for center, indices in zip(cloud, cloud_indices):
            expected = sorted(KDTree(cloud).query_ball_point(center, 0.02))
            if nearest:
                expected.sort(key=lambda i: np.linalg.norm(cloud[i] - center))
            assert indices.tolist() == (expected + expected[:1] * 8)[:8]


@pytest.mark.parametrize("nearest", [True, False])
@pytest.mark.parametrize(("radius", "count"), [(1.5, 16), (100, 40), (100, 160)])
def test_ball_query_orders_ties_by_index_and_pads_sparse_balls(radius, count, nearest, platform_form):
    rng = np.random.default_rng(0)
    points, centers = np.float32(rng.integers(5, size=(150, 3))), np.float32(rng.integers(-2, 6, size=(200, 3)))
    actual = jax.jit(lambda *x: ops.ball_query.__wrapped__(*x, radius, count, nearest))(centers, points)
    for distances, indices in zip(np.linalg.norm(centers[:, None] - points, axis=2), actual.tolist()):
        order = np.argsort(distances, stable=True) if nearest else range(len(points))
        expected = [i for i in order if distances[i] < radius] or [0]
        assert indices == (expected + expected[:1] * count)[:count]


def test_find_nearest_neighbors_matches_kd_tree():
    np.testing.assert_array_equal(
        ops.find_nearest_neighbors(CLOUDS[0], CLOUDS[1]), KDTree(CLOUDS[1]).query(CLOUDS[0])[1]
    )


@pytest.mark.parametrize(
    ("kernel_size", "stride", "groups", "output_channels"), [(3, 1, 8, 8), (3, 2, 8, 8), (5, 2, 4, 12), (3, 2, 1, 4)]
)
def test_convolve_matches_xla_outputs_and_gradients(kernel_size, stride, groups, output_channels):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 9, 10, 8))
    kernel = rng.normal(size=(kernel_size, kernel_size, 8 // groups, output_channels))

    def convolve_reference(x, kernel):
        padding = [(kernel_size // 2,) * 2] * 2
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, LAYOUT, groups)

    def compute_output_and_gradients(convolve):
        y, pullback = jax.vjp(convolve, x, kernel)
        return y, *pullback(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))

    actual_results = compute_output_and_gradients(lambda x, kernel: ops.convolve(x, kernel, stride, groups=groups))
    for actual, expected in zip(actual_results, compute_output_and_gradients(convolve_reference)):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("batch_size", "dilation"), [(14, 1), (14, 2), (14, 4), (1, 4)])
def test_convolve_matches_sum_over_taps_with_128_channels(batch_size, dilation):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(batch_size, 15, 10, 128)), rng.normal(0, 0.03, (3, 3, 128, 136))
    padded = np.pad(x, [(0, 0), (dilation,) * 2, (dilation,) * 2, (0, 0)])
    expected = sum(padded[:, dilation * i :, dilation * j :][:, :15, :10] @ kernel[i, j] for i, j in np.ndindex(3, 3))
    np.testing.assert_allclose(ops.convolve(x, kernel, dilation=dilation), expected, atol=5e-5)


def assert_equal_outputs_and_gradients(convolve, reference, input_shape, kernel_shape):
    """Compare the functions on random inputs, within 2e-5 of each result's largest magnitude."""
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape, np.float32) for shape in (input_shape, kernel_shape))
    cotangent = rng.standard_normal(jax.eval_shape(reference, x, kernel).shape, np.float32)

    @jax.jit(static_argnums=0)
    def compute_results(function, x, kernel, cotangent):
        y, pullback = jax.vjp(function, x, kernel)
        return y, *pullback(cotangent)

    for actual, expected in zip(*(compute_results(f, x, kernel, cotangent) for f in (convolve, reference))):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * abs(expected).max(), rtol=0)


@pytest.mark.parametrize(
    ("input_shape", "kernel_size", "stride", "dilation"),
    [
        pytest.param((1, 15, 14, 256), 3, 1, 1, id="winograd-in-channel-blocks"),
        pytest.param((1, 15, 14, 256), 3, 1, 4, id="dilated-winograd"),
        pytest.param((2, 7, 8, 128), 3, 1, 1, id="taps"),
        pytest.param((2, 7, 8, 128), 3, 2, 1, id="strided-taps"),
        pytest.param((2, 17, 20, 3), 7, 2, 1, id="stem"),
    ],
)
def test_convolve_matches_xla_with_256_output_channels(input_shape, kernel_size, stride, dilation):
    def convolve_reference(x, kernel):
        padding = [(dilation * (kernel_size // 2),) * 2] * 2
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, LAYOUT)

    convolve = partial(ops.convolve, stride=stride, dilation=dilation)
    kernel_shape = (kernel_size, kernel_size, input_shape[3], 256)
    assert_equal_outputs_and_gradients(convolve, convolve_reference, input_shape, kernel_shape)


@pytest.mark.parametrize("input_shape", [(2, 5, 6, 8), (4, 23, 26, 192)])
def test_convolve_transposed_matches_xla_outputs_and_gradients(input_shape):
    def convolve_reference(x, kernel):
        return jax.lax.conv_general_dilated(x, kernel[::-1, ::-1], (1, 1), [(1, 2)] * 2, (2, 2), None, LAYOUT)

    kernel_shape = (3, 3, input_shape[3], input_shape[3] + 8)
    assert_equal_outputs_and_gradients(convolve_transposed, convolve_reference, input_shape, kernel_shape)


def test_sample_uniform_is_uniform_and_uncorrelated_across_keys_streams_and_neighbors():
    first_key, second_key = jax.random.split(jax.random.key(0))
    key_stream_pairs = (first_key, 0), (first_key, 1), (second_key, 0)
    samples = np.array([noise.sample_uniform(key, (200, 100), stream) for key, stream in key_stream_pairs])
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 0.01
    series = [*samples, np.roll(samples[0], 1, axis=0), np.roll(samples[0], 1, axis=1)]
    assert abs(np.corrcoef(np.reshape(series, (5, -1))) - np.eye(5)).max() < 0.025


def test_apply_max_pool_matches_scipy():
    x = np.random.default_rng(0).normal(size=(2, 9, 10, 3)).astype(np.float32)
    np.testing.assert_array_equal(
        apply_max_pool(x), ndimage.maximum_filter(x, (1, 3, 3, 1), mode="nearest")[:, ::2, ::2]
    )


def test_public_functions_do_not_recompile_on_second_call_without_jit(caplog):
    cloud, pose, symmetries = CLOUDS[0], Pose(np.eye(3), np.zeros(3)), np.eye(4)[None]

    def call_functions():
        ops.farthest_point_sample(cloud, 4)
        ops.ball_query(cloud, cloud, 0.02, 4)
        ops.find_nearest_neighbors(cloud, cloud)
        errors.add_s(pose, pose, cloud)
        errors.mssd(pose, pose, cloud, symmetries)
        geometry.rasterise(cloud, np.array([[0, 1, 2]]), pose, np.eye(3), (4, 4))

    for expects_compilation in (True, False):
        caplog.clear()
        with jax.log_compiles():
            call_functions()
        assert ("Compiling" in caplog.text) == expects_compilation
