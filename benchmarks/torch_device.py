"""Device selection, synchronization and compilation for the PyTorch baselines."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import torch

from benchmarks.harness import Case


def use_jax_device() -> None:
    """Set PyTorch's default device to JAX's device type, seed it, and enable TF32 and cuDNN autotuning on a GPU."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    # An explicit "cpu" would add a Python hook to every PyTorch call.
    torch.set_default_device("cuda" if jax.default_backend() == "gpu" else None)
    torch.manual_seed(0)


def add_synchronization(function: Callable[[], Any]) -> Callable[[], None]:
    """Return a wrapper of `function` that blocks until the device has completed its operations."""

    def run_and_synchronize() -> None:
        function()
        if jax.default_backend() == "gpu":
            torch.cuda.synchronize()

    return run_and_synchronize


def build_network_case(
    run_posejax: Callable[[], Any],
    module: torch.nn.Module,
    forward: Callable[..., Any],
    batches: Sequence[Sequence[torch.Tensor]],
    baseline_name: str = "PyTorch",
) -> Case:
    """Build the case whose baselines call `forward(module, *batch)` for all `batches`, eagerly and compiled.

    If `module` is in training mode, `forward` returns a loss, which is backpropagated. A GPU uses CUDA graphs.
    """
    is_gpu = jax.default_backend() == "gpu"

    def run_batches(function: Callable[..., Any]) -> None:
        if module.training:
            # The replay of a CUDA graph overwrites its outputs, so accumulated gradients need separate buffers.
            module.zero_grad(set_to_none=not (is_gpu and len(batches) > 1))
        with torch.inference_mode(not module.training):
            for batch in batches:
                outputs = function(module, *batch)
                if module.training:
                    outputs.backward()

    torch.compiler.reset()  # The graphs of earlier cases would count toward Dynamo's recompilation limit.
    compiled_forward = torch.compile(forward, dynamic=False, mode="reduce-overhead" if is_gpu else None)
    run_eager, run_compiled = (add_synchronization(partial(run_batches, f)) for f in (forward, compiled_forward))
    return Case(run_posejax, run_eager, baseline_name, run_compiled_baseline=run_compiled)
