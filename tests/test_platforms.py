"""Selection of platform-specific implementations, and avoidance of operations that stall XLA's GPU compiler."""

import json
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.gpu_programs import PROGRAMS
from benchmarks.hlo import count_operations
from data_pipelines.demo_objects import IMAGE_SHAPE, INTRINSICS, create_demo_objects
from posejax.geometry import rasterizer
from posejax.geometry.numerics import compute_norm, normalize_vectors
from posejax.geometry.platforms import iterate_function, map_examples, materialize_array
from posejax.geometry.transforms import build_cross_matrix
from posejax.methods import METHODS
from posejax.types import Pose

VECTORS = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)
DUCK_MESH = create_demo_objects()[1].mesh
POSE = Pose(Rotation.random(rng=0).as_matrix(), np.array([0, 0, 0.2]))
SCENE = DUCK_MESH.vertices, DUCK_MESH.faces, POSE, INTRINSICS


@jax.jit(static_argnums=4)
def render_in_chunks(vertices, faces, pose, intrinsics, shape):
    triangles = rasterizer._project_triangles(vertices, faces, pose, intrinsics)
    inverse_depths, face_indices = (x.reshape(shape) for x in rasterizer._rasterize_in_chunks(triangles, shape, 2048))
    return jax.numpy.where(face_indices >= 0, 1 / inverse_depths, 0), face_indices


def export_mlir(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_export_uses_implementation_of_target_platform(platform):
    is_cpu = platform == "cpu"
    assert ("stablehlo.scatter" in export_mlir(materialize_array, platform, VECTORS)) == is_cpu
    assert ("stablehlo.while" in export_mlir(partial(map_examples, compute_norm), platform, VECTORS)) == is_cpu
    assert ("stablehlo.while" in export_mlir(lambda x: iterate_function(jax.numpy.cos, x, 3), platform, 1.0)) == is_cpu
    mlir = export_mlir(partial(rasterizer.rasterise, shape=IMAGE_SHAPE), platform, *SCENE)
    assert ("tensor<2048x" in mlir, "tensor<32768x" in mlir) == (is_cpu, not is_cpu)
    assert ("stablehlo.while" in export_mlir(partial(rasterizer.rasterise, shape=(32, 32)), platform, *SCENE)) == is_cpu


@pytest.mark.parametrize("stride", [1, 8])
def test_rasterize_implementations_return_equal_depth(platform_form, stride):
    shape = IMAGE_SHAPE[0] // stride, IMAGE_SHAPE[1] // stride
    scene = *SCENE[:3], INTRINSICS / [[stride], [stride], [1]]
    depth, face_indices = jax.jit(lambda *scene: rasterizer.rasterise.__wrapped__(*scene, shape))(*scene)
    expected, expected_indices = render_in_chunks(*scene, shape)
    assert np.count_nonzero(expected) > 10_000 / stride**2 and np.mean(face_indices != expected_indices) < 1e-3
    np.testing.assert_allclose(depth, expected, atol=1e-6)


@pytest.mark.parametrize("iteration_count", [0, 1, 5, 20])
def test_iterate_function_applies_the_function_repeatedly(platform_form, iteration_count):
    assert iterate_function(lambda x: 2 * x, np.float32(3), iteration_count) == 3 * 2**iteration_count


def test_normalize_vectors_matches_numpy_without_reduction():
    expected = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    np.testing.assert_allclose(normalize_vectors(VECTORS), expected, atol=1e-6)
    assert "stablehlo.reduce" not in export_mlir(normalize_vectors, "cuda", VECTORS)


def test_build_cross_matrix_matches_numpy_in_large_batch():
    products = np.einsum("nij,nj->ni", jax.jit(jax.vmap(build_cross_matrix))(VECTORS), VECTORS[::-1])
    np.testing.assert_allclose(products, np.cross(VECTORS, VECTORS[::-1]), atol=1e-5)


SHARDING_PROGRAM = """
import jax, numpy as np
from posejax.distributed import get_batch_shardings
from posejax.geometry.platforms import is_sharded

def print_is_sharded(x):
    print(is_sharded(x + 1))

x = np.zeros((2, 3))
jax.jit(print_is_sharded)(x)
jax.jit(print_is_sharded)(jax.device_put(x, get_batch_shardings(jax.devices()[:1])[1]))
jax.jit(jax.vmap(print_is_sharded))(jax.device_put(x, get_batch_shardings()[1]))
jax.pmap(print_is_sharded)(x)
"""


def test_is_sharded_is_true_only_under_partitioned_jit():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", SHARDING_PROGRAM], env=environment, text=True)
    assert output.split() == ["False", "False", "True", "False"]


HLO_TEXT = """
%body (p: f32[]) -> f32[] {
  %a = f32[] fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = (f32[], f32[]) all-reduce-start(%a), to_apply=%fused
}

%fused (p: f32[]) -> f32[] {
  ROOT %c = f32[] copy(%p)
}

ENTRY %main (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %d = f32[] while(%p), condition=%fused, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %e = f32[] while(%d), condition=%fused, body=%body
  %f = f32[] conditional(%p, %e, %e), true_computation=%fused, false_computation=%body
  ROOT %g = f32[] conditional(%p, %f, %f), branch_computations={%body, %fused}
}
"""


def test_count_operations_includes_loops_and_branches():
    assert count_operations(HLO_TEXT) == {"kernel_count": 16, "dynamic_loop_count": 1, "all_reduce_count": 8}


def test_gpu_programs_include_every_method():
    expected_names = {f"{name}/{kind}" for name in METHODS for kind in ("train", "predict")}
    assert expected_names - PROGRAMS.keys() == {"zero_shot/train"}


@pytest.mark.slow
@pytest.mark.skipif("POSEJAX_TEST_CUDA_PYTHON" not in os.environ, reason="POSEJAX_TEST_CUDA_PYTHON is not set")
@pytest.mark.parametrize("name", ["render", "hybrid/train", "fusionnetv2/train"])
def test_program_compiles_for_gpu_with_default_flags(name, tmp_path):
    """Compile with the interpreter in POSEJAX_TEST_CUDA_PYTHON, which must have the `cuda` extra.

    The timeout is several times the usual duration, and detects a compiler that does not terminate.
    """
    command = [os.environ["POSEJAX_TEST_CUDA_PYTHON"], "-m", "benchmarks.gpu_compile", name]
    subprocess.run([*command, "--json", tmp_path / "rows"], env=os.environ | {"XLA_FLAGS": ""}, check=True, timeout=600)
    (row,) = json.loads((tmp_path / "rows").read_text())
    assert row["name"] == name and row["kernel_count"] > 0 and row["temporary_gb"] > 0
    assert name == "render" or row["dynamic_loop_count"] == 0
