"""The library's compiled programs at full size. Each is lowered for given devices from shapes alone."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Lowered
from ml_collections import ConfigDict

from benchmarks.encoder_weights import create_random_weights
from data_pipelines.demo_objects import IMAGE_SHAPE, INTRINSICS, create_demo_objects
from data_pipelines.sources.mesh import MeshTrainingData
from posejax import distributed, methods, pnp
from posejax.config.overrides import resolve_config
from posejax.evaluation import errors, vsd
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.inputs.packed_meshes import PackedMeshes
from posejax.inputs.patches import create_blank_patch, extract_patch, stack_patches
from posejax.inputs.scenes import render_scene
from posejax.inputs.textures import generate_textures
from posejax.inputs.viewpoints import sample_viewpoints
from posejax.layers.dinov2 import convert_dinov2_weights
from posejax.methods.base import Model, SupportsDescriptors
from posejax.methods.hybrid.view_tables import build_view_table
from posejax.methods.segmenter import detection
from posejax.methods.segmenter.component import Segmenter
from posejax.methods.zero_shot.descriptors import DescriptorModel, encode_images
from posejax.methods.zero_shot.templates import render_template
from posejax.pipeline.estimator import predict_batch
from posejax.pipeline.objects import ObjectArrays, pack_objects
from posejax.pipeline.pose_refinement import create_refinement_pipeline
from posejax.pipeline.protocols import PipelineInputs, TrainingStage, Variables
from posejax.registration.surfaces import KEYPOINT_COUNT, build_surface_model
from posejax.tracking.step import PATCH_SPEC, track_object
from posejax.training.block import BlockBatches, create_block_function
from posejax.training.preview import create_preview_function
from posejax.training.renders import render_records
from posejax.training.step import StepInputs, initialize_state
from posejax.types import Patch, Pose, UserError

Overrides = Mapping[str, Any]

_BATCH_SIZES = {"hybrid": 256, "hybrid_rgb": 256}  # Per device.
_DEFAULT_BATCH_SIZE = 32
BLOCK_LENGTH = 64  # of every program whose name contains "/train"
_RECORD_COUNT = 2048
DESCRIPTOR_OVERRIDES = {"model.encoder": "facebook/dinov2-small", "model.refiner_backbone": "resnet18"}
_SEGMENTER_OVERRIDES = {"model.segmenter_share": 0.25}
_CORRESPONDENCE_COUNT = 512
_VERTEX_COUNT = 8192
_SYMMETRY_COUNT = 512


class Program(NamedTuple):
    """`lower` takes the target devices, and config overrides by dotted name."""

    lower: Callable[[Sequence[Any], Overrides], Lowered]
    device_count: int = 1


def get_shapes(arrays: Any, sharding: Any, batch_shape: tuple[int, ...] = ()) -> Any:
    """Return the shapes of `arrays` with `batch_shape` prepended, under `sharding`."""

    def get_shape(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*batch_shape, *array.shape), array.dtype, sharding=sharding)

    return jax.tree.map(get_shape, arrays)


def _create_array(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _create_poses(*batch_shape: int) -> Pose:
    return Pose(_create_array(*batch_shape, 3, 3), _create_array(*batch_shape, 3))


def _lower_function(function: Callable[..., Any], devices: Sequence[Any], *arguments: Any) -> Lowered:
    return jax.jit(function).lower(*get_shapes(arguments, distributed.get_batch_shardings(devices)[0]))


def _build_model(name: str, device_count: int, overrides: Overrides) -> tuple[Model, ConfigDict]:
    batch_size = device_count * _BATCH_SIZES.get(name, _DEFAULT_BATCH_SIZE)
    config = resolve_config({"model.name": name, "batch_size": batch_size, **overrides})
    return methods.build_model(config.model, len(create_demo_objects())), config


def _get_batch_shapes(config: ConfigDict, devices: Sequence[Any], length: int) -> BlockBatches:
    replicated, sharded = distributed.get_batch_shardings(devices)
    indices = np.zeros((len(devices), length, config.batch_size // len(devices)), np.uint16)
    return BlockBatches(
        get_shapes(np.zeros(length, np.int16), replicated),
        get_shapes(create_blank_patch(config.data.patch_size), replicated, (_RECORD_COUNT,)),
        record_indices=get_shapes(indices, sharded),
    )


def lower_block(stage: TrainingStage, model: Model, config: ConfigDict, devices: Sequence[Any], length: int) -> Lowered:
    """Lower a block of `length` training steps on resident records."""
    replicated, _ = distributed.get_batch_shardings(devices)
    state = jax.eval_shape(partial(initialize_state, model, config), np.uint32(0))
    data = MeshTrainingData(create_demo_objects(), config.data)
    step_inputs = StepInputs(np.uint32(0), np.int32(0), np.int32(0), np.int32(1))
    constants = step_inputs, np.int32(length), pack_objects(data.objects), data.backgrounds
    function, batches = create_block_function(stage, config, devices), _get_batch_shapes(config, devices, length)
    return function.lower(get_shapes(state, replicated), batches, *get_shapes(constants, replicated))


def _lower_preview(devices: Sequence[Any], overrides: Overrides) -> Lowered:
    model, config = _build_model("hybrid", len(devices), _SEGMENTER_OVERRIDES | {"batch_size": 16, **overrides})
    data, batches = MeshTrainingData(create_demo_objects(), config.data), _get_batch_shapes(config, devices, 1)
    replicated, _ = distributed.get_batch_shardings(devices)
    step, *constants = get_shapes((np.int32(0), pack_objects(data.objects), data.backgrounds), replicated)
    return create_preview_function(model, config, devices).lower(step, batches, *constants)


def _lower_train_step(
    name: str, stage_name: str, defaults: Overrides, devices: Sequence[Any], overrides: Overrides
) -> Lowered:
    model, config = _build_model(name, len(devices), {"model.dtype": "bfloat16", **defaults, **overrides})
    stages = {stage.name: stage for stage in model.stages}
    if stage_name not in stages:
        raise UserError(f"The overrides disable stage {stage_name!r} of {name}. Its stages are: {', '.join(stages)}.")
    return lower_block(stages[stage_name], model, config, devices, BLOCK_LENGTH)


@cache
def _pack_demo_objects() -> ObjectArrays:
    objects = create_demo_objects()
    surface = build_surface_model(objects[2])  # Surface models of all objects have the same shapes.
    return pack_objects(objects, jax.tree.map(lambda x: np.stack([x] * len(objects)), surface))


def _create_zero_shot_variables() -> Variables:
    encoder, object_count = convert_dinov2_weights(create_random_weights(), 10), len(create_demo_objects())
    shapes = (384,), (384, 96), (KEYPOINT_COUNT, 96)
    descriptors = DescriptorModel(*(_create_array(object_count, *shape) for shape in shapes))
    return {"encoder": encoder, "descriptors": descriptors._asdict()}


def create_pipeline_inputs(model: Model, patches: Patch) -> PipelineInputs:
    """Return inputs of the right shapes for the pipeline of `model` on the demo objects."""
    variables = model.get_variable_shapes() if model.stages else _create_zero_shot_variables()
    if isinstance(model.pipeline.coarse_estimator, SupportsDescriptors):
        duck, variables = create_demo_objects()[1], variables | _create_zero_shot_variables()
        table = build_view_table(duck, build_surface_model(duck), sample_viewpoints({duck.id: duck}))
        variables["descriptors"] |= jax.tree.map(lambda x: np.stack([x] * len(create_demo_objects())), table._asdict())
    needs_surfaces = model.pipeline.input_spec.needs_surfaces
    return PipelineInputs(
        variables, patches, _pack_demo_objects() if needs_surfaces else pack_objects(create_demo_objects())
    )


def _lower_template_renderer(devices: Sequence[Any], _: Overrides) -> Lowered:
    mesh = PackedMeshes.from_objects(create_demo_objects(), 168, 65536).select_row(0)
    keypoints = _create_array(KEYPOINT_COUNT, 3)
    arguments = np.int32(0), _create_array(3, 3), mesh, keypoints, keypoints, generate_textures()
    return _lower_function(partial(render_template, size=168, margin=1.1), devices, *arguments)


def _lower_tile_encoder(devices: Sequence[Any], _: Overrides) -> Lowered:
    return _lower_function(
        encode_images, devices, _create_zero_shot_variables()["encoder"], _create_array(1, 252, 336, 3)
    )


def _lower_prediction(name: str, devices: Sequence[Any], overrides: Overrides) -> Lowered:
    model, _ = _build_model(name, 1, overrides)
    rgb, mask, box = np.zeros((*IMAGE_SHAPE, 3), np.uint8), np.ones(IMAGE_SHAPE, bool), np.array([100.0, 60, 120, 120])
    input_spec = model.pipeline.input_spec
    window = input_spec.create_window(box, mask if input_spec.needs_mask else None, rgb.shape)
    patch = extract_patch(window, rgb, _create_array(*IMAGE_SHAPE), mask, INTRINSICS, box, 1)
    inputs = create_pipeline_inputs(model, stack_patches([patch]))
    return _lower_function(partial(predict_batch, model.pipeline), devices, inputs)


def _lower_refinement(name: str, devices: Sequence[Any], overrides: Overrides) -> Lowered:
    model, _ = _build_model(name, 1, overrides)
    pipeline = create_refinement_pipeline(model.pipeline)
    patches = stack_patches([create_blank_patch(pipeline.input_spec.patch_spec.size)])
    inputs = create_pipeline_inputs(model, patches)._replace(objects=_pack_demo_objects())
    return _lower_function(partial(predict_batch, pipeline), devices, inputs)


def _lower_segmenter(devices: Sequence[Any], overrides: Overrides) -> Lowered:
    model, _ = _build_model("hybrid", 1, {**_SEGMENTER_OVERRIDES, **overrides})
    if not isinstance(segmenter := model.pipeline.detector, Segmenter):
        raise UserError("model.segmenter_share must be positive to compile the segmenter, got 0.")
    collections = model.get_variable_shapes()[segmenter.name]
    canvas = np.zeros((segmenter.segmenter_side, segmenter.segmenter_side * 3 // 2, 3), np.uint8)
    return _lower_function(partial(detection.compute_votes, segmenter.network), devices, collections, canvas)


def _lower_tracking_step(devices: Sequence[Any], _: Overrides) -> Lowered:
    model, patch = jax.tree.map(lambda column: column[0], _pack_demo_objects()), create_blank_patch(PATCH_SPEC.size)
    return _lower_function(track_object, devices, model, patch, _create_poses(), _create_array(3, 3))


def _lower_renderer(devices: Sequence[Any], overrides: Overrides) -> Lowered:
    _, config = _build_model("hybrid", 1, {"renders.neighbors": 2, **overrides})
    size, margin = config.data.patch_size, config.data.patch_margin
    data = MeshTrainingData(create_demo_objects(), config.data)
    scene = PackedMeshes.from_objects(data.objects, size / margin), data.viewpoints, data.backgrounds.textures
    indices = np.zeros(config.batch_size, np.uint32)
    render = partial(
        render_records,
        size=size,
        margin=margin,
        neighbor_count=config.renders.neighbors,
        appearance_noise=config.renders.appearance,
    )
    return _lower_function(render, devices, np.uint32(0), indices, scene)


def _lower_scene_renderer(devices: Sequence[Any], _: Overrides) -> Lowered:
    meshes = [model.mesh for model in create_demo_objects().values()]
    mesh_arrays = [(mesh.vertices.astype("f4"), mesh.faces, mesh.colors) for mesh in meshes]
    arguments = jax.random.key(0), mesh_arrays, np.float32(0.13), cast_to_float32(INTRINSICS)
    return _lower_function(partial(render_scene, shape=IMAGE_SHAPE), devices, *arguments)


def _create_correspondences() -> tuple[np.ndarray, ...]:
    """Return zero-filled points, pixels, intrinsics and weights."""
    points, pixels = (_create_array(_DEFAULT_BATCH_SIZE, _CORRESPONDENCE_COUNT, width) for width in (3, 2))
    return points, pixels, _create_array(3, 3), pixels


def _lower_pnp_solver(devices: Sequence[Any], _: Overrides) -> Lowered:
    depths = _create_array(_DEFAULT_BATCH_SIZE, _CORRESPONDENCE_COUNT)
    return _lower_function(lambda z, *rest: pnp.solve(*rest, depths=z), devices, depths, *_create_correspondences())


def _lower_pnp_loss(devices: Sequence[Any], _: Overrides) -> Lowered:
    def compute_loss(correspondences: tuple[Any, ...], key: Any, target: Pose) -> Any:
        loss = pnp.pose_loss(key, *correspondences, target)
        return (loss.monte_carlo + loss.translation + loss.rotation).mean()

    arguments = _create_correspondences(), jax.random.key(0), _create_poses(_DEFAULT_BATCH_SIZE)
    return _lower_function(jax.value_and_grad(compute_loss), devices, *arguments)


def _lower_pnp_sampler(devices: Sequence[Any], _: Overrides) -> Lowered:
    return _lower_function(pnp.sample_poses, devices, jax.random.key(0), *_create_correspondences())


def _lower_pose_error(
    compute_error: Any, shapes: Sequence[tuple[int, ...]], devices: Sequence[Any], _: Overrides
) -> Lowered:
    compute_errors = jax.vmap(compute_error, (0, 0, *[None] * len(shapes)))
    poses = _create_poses(64)
    return _lower_function(compute_errors, devices, poses, poses, *(_create_array(*shape) for shape in shapes))


def _lower_vsd(devices: Sequence[Any], _: Overrides) -> Lowered:
    mesh = _create_array(_VERTEX_COUNT, 3), np.zeros((2 * _VERTEX_COUNT, 3), np.int32)
    depth, intrinsics, diameter = _create_array(480, 640), _create_array(3, 3), _create_array()
    arguments = mesh, _create_poses(), _create_poses(), depth, intrinsics, diameter
    return _lower_function(vsd.compute_vsd_from_mesh, devices, *arguments)


def _list_programs() -> dict[str, Program]:
    programs = {"render": Program(_lower_renderer), "render/scene": Program(_lower_scene_renderer)}
    for name, method_class in methods.METHODS.items():
        for index, stage in enumerate(method_class(1).stages):
            suffix = f"/{stage.name}" if index else ""
            programs[f"{name}/train{suffix}"] = Program(partial(_lower_train_step, name, stage.name, {}))
        programs[f"{name}/predict"] = Program(partial(_lower_prediction, name))
    for name in ("zero_shot", "hybrid", "lightfusion"):
        programs[f"{name}/refine"] = Program(partial(_lower_refinement, name))
    for mode in ("jit", "pmap"):
        programs[f"hybrid/train/{mode}8"] = Program(partial(_lower_train_step, "hybrid", "pose", {"parallel": mode}), 8)
    vertices, symmetries, intrinsics = (_VERTEX_COUNT, 3), (_SYMMETRY_COUNT, 4, 4), (3, 3)
    argument_shapes = {
        errors.add: [vertices],
        errors.add_s: [vertices],
        errors.reprojection: [vertices, intrinsics],
        errors.rotation_degrees: [],
        errors.translation_distance: [],
        errors.mssd: [vertices, symmetries],
        errors.mspd: [vertices, symmetries, intrinsics],
    }
    score_programs = {
        f"score/{compute_error.__name__}": Program(partial(_lower_pose_error, compute_error, shapes))
        for compute_error, shapes in argument_shapes.items()
    }
    return programs | {
        "descriptors/train": Program(partial(_lower_train_step, "hybrid_rgb", "refiner", DESCRIPTOR_OVERRIDES)),
        "descriptors/predict": Program(
            lambda devices, x: _lower_prediction("hybrid_rgb", devices, {**DESCRIPTOR_OVERRIDES, **x})
        ),
        "zero_shot/template": Program(_lower_template_renderer),
        "zero_shot/tile": Program(_lower_tile_encoder),
        "segmenter/train": Program(partial(_lower_train_step, "hybrid", "segmenter", _SEGMENTER_OVERRIDES)),
        "segmenter/predict": Program(_lower_segmenter),
        "preview": Program(_lower_preview),
        "track/step": Program(_lower_tracking_step),
        "pnp/solve": Program(_lower_pnp_solver),
        "pnp/loss": Program(_lower_pnp_loss),
        "pnp/sample": Program(_lower_pnp_sampler),
        **score_programs,
        "score/vsd": Program(_lower_vsd),
    }


PROGRAMS = _list_programs()
