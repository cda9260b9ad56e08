"""RGB-D network benchmarks against PyTorch: float32, a 120 x 120 crop, 500 points and 13 objects."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.baselines import rgbd
from benchmarks.harness import Case
from benchmarks.torch_device import build_network_case, use_jax_device
from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.records.extraction import extract_records
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.inputs.backgrounds import BackgroundBank
from posejax.inputs.patches import stack_patches
from posejax.inputs.textures import generate_textures
from posejax.layers import Mode
from posejax.methods.point_losses import confidence_loss
from posejax.methods.regression import Regression, Sample
from posejax.pipeline.estimator import Estimator
from posejax.runs.pytorch.state_dicts import convert_state_dict
from posejax.training.block import BlockBatches
from posejax.training.device_mapping import replicate_arrays, shard_local_rows
from posejax.training.trainer import Trainer

OBJECT_COUNT = 13
BASELINES = {"lightfusion": rgbd.LightFusion, "densefusion": rgbd.DenseFusion}
_HYBRID_BASELINE_NAME = "a different model: DenseFusion in PyTorch"


def generate_inputs(batch: int, size: int = 120) -> tuple[np.ndarray, ...]:
    """Return `batch` images, pixel indices, hemispherical clouds, object indices, model points and target points."""
    rng = np.random.default_rng(0)
    images = rng.normal(size=(batch, size, size, 3)).astype(np.float32)
    pixel_indices = np.sort([rng.permutation(size * size)[:500] for _ in range(batch)])
    directions = rng.normal(size=(batch, 500, 3))
    directions[..., 2] = -abs(directions[..., 2])
    clouds = (0.08 * directions / np.linalg.norm(directions, axis=-1, keepdims=True) + [0, 0, 0.9]).astype(np.float32)
    model_points = rng.normal(0, 0.04, (batch, 500, 3)).astype(np.float32)
    object_indices = rng.integers(OBJECT_COUNT, size=batch)
    target_points = model_points[..., ::-1] + np.float32([0, 0, 0.9])
    return images, pixel_indices, clouds, object_indices, model_points, target_points


def convert_to_torch(arrays: tuple[np.ndarray, ...]) -> list[torch.Tensor]:
    """Convert `arrays` to tensors, transposing images from [B, H, W, C] to [B, C, H, W]."""
    transposed_arrays = (array.transpose(0, 3, 1, 2) if array.ndim == 4 else array for array in arrays)
    return [torch.tensor(np.ascontiguousarray(array)) for array in transposed_arrays]


def convert_baseline(name: str, baseline: torch.nn.Module) -> tuple[Regression, dict[str, Any]]:
    """Return the posejax method `name`, and its variables converted from the weights of `baseline`."""
    method: Any = methods.METHODS[name](OBJECT_COUNT, crop_size=120, centred=False, quaternions=True, refiner_share=0.0)
    template = jax.eval_shape(method.stages[0].initialize_variables, jax.random.key(0))
    state_dict = {key: value.cpu().numpy() for key, value in baseline.state_dict().items()}
    return method, jax.device_put({"pose": convert_state_dict(state_dict, template)})


def _create_baseline(name: str) -> torch.nn.Module:
    use_jax_device()
    return BASELINES[name](OBJECT_COUNT)


def _build_case(
    run_posejax: Callable[[], Any], module: torch.nn.Module, batch_size: int, baseline_name: str = "PyTorch"
) -> Case:
    """Build the case whose baseline is the gradient of `module` in training mode, and otherwise its pose."""
    # The original DenseFusion does not support batches.
    microbatch_size = 1 if isinstance(module, rgbd.DenseFusion) else batch_size
    batches = list(zip(*(tensor.split(microbatch_size) for tensor in convert_to_torch(generate_inputs(batch_size)))))
    forward = _compute_baseline_loss if module.training else _predict_baseline_pose
    return build_network_case(run_posejax, module, forward, batches, baseline_name)


def _predict_baseline_pose(module: torch.nn.Module, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    wxyz, translations, confidences, _ = module(*tensors[:4])
    best_indices = torch.arange(len(wxyz)), confidences.argmax(dim=1)
    return rgbd.convert_wxyz_to_matrix(wxyz[best_indices]), translations[best_indices]


def build_inference_case(name: str, batch: int) -> Case:
    """Build the case that maps the network's inputs to the highest-confidence pose, without the refiner."""
    method, variables = convert_baseline(name, module := _create_baseline(name).eval())
    images, pixel_indices, clouds, object_indices, *_ = jax.device_put(generate_inputs(batch))
    regress_pose = jax.jit(lambda *arguments: method.regress_pose(*arguments)[0])

    def run_posejax() -> Any:
        return regress_pose(variables["pose"], Sample(images, pixel_indices, clouds, None, None), object_indices)

    return _build_case(run_posejax, module, batch)


def _compute_baseline_loss(module: torch.nn.Module, *tensors: torch.Tensor) -> torch.Tensor:
    return rgbd.compute_asymmetric_loss(module(*tensors[:4]), *tensors[4:], 0.01)


def build_training_case(name: str, batch: int) -> Case:
    """Build the case of a forward pass with dropout, the asymmetric loss and a backward pass, without an optimizer."""
    method, variables = convert_baseline(name, module := _create_baseline(name))

    def compute_loss(params: Any, arrays: Any, symmetric: jax.Array, dropout_keys: jax.Array) -> tuple[jax.Array, Any]:
        (hypotheses, _), updates = method.network.apply(
            variables["pose"] | {"params": params}, *arrays[:4], Mode(True), dropout_keys, mutable=["batch_stats"]
        )
        return confidence_loss(hypotheses, *arrays[4:], symmetric, 0.01)[0], updates

    compute_gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    dropout_keys = jax.random.split(jax.random.key(0), batch)
    arguments = jax.device_put((generate_inputs(batch), np.zeros(batch, bool), dropout_keys))
    return _build_case(lambda: compute_gradients(variables["pose"]["params"], *arguments), module, batch)


def build_hybrid_inference_case(search: bool) -> Case:
    """Build the case that maps a patch in host memory to a pose in host memory, including cropping and PnP."""
    objects = {1: create_demo_objects()[1]}
    model = methods.build_model(resolve_config({"model.name": "hybrid", "model.search": search}).model, len(objects))
    patches = [extract_records(next(render_demo_frames(objects, 1, seed=0)), objects, 128, 2.0)[0].patch]
    variables = jax.jit(model.initialize_variables)(jax.random.key(0, impl="rbg"))
    estimator = Estimator(model.pipeline, variables, objects)
    module = _create_baseline("densefusion").eval()
    return _build_case(lambda: estimator.estimate_poses(patches, use_batches=False), module, 1, _HYBRID_BASELINE_NAME)


def build_hybrid_training_case() -> Case:
    """Build the case of a full training step on resident records, including augmentation and the optimizer."""
    objects, config = {1: create_demo_objects()[1]}, resolve_config({"model.name": "hybrid"})
    frames = render_demo_frames(objects, 16, seed=0)
    patches = stack_patches([extract_records(frame, objects, 128, 2.0)[0].patch for frame in frames])
    model = methods.build_model(config.model, len(objects))
    trainer = Trainer(model, config, objects, BackgroundBank(generate_textures()))
    state, records = trainer.initialize_state(), replicate_arrays(patches)
    indices = shard_local_rows(np.arange(16, dtype=np.uint8).reshape(jax.local_device_count(), 1, -1))
    batches = BlockBatches(np.zeros(1, np.int16), records, record_indices=indices)

    def take_step() -> Any:
        nonlocal state
        state, metrics = trainer.run_block("pose", state, batches, (0, 0, config.steps), 1)
        return metrics

    return _build_case(take_step, _create_baseline("densefusion"), 16, _HYBRID_BASELINE_NAME)
