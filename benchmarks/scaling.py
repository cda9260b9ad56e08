"""`python -m benchmarks.scaling`: estimate data-parallel scaling from the compiled step, without timing it."""

import math
import re
from unittest import mock

import click
import jax

from posejax.evaluation.tables import Table

_COLLECTIVE = re.compile(r"= (.+?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def parse_collective_sizes(hlo_text: str) -> list[int]:
    """Return the result size in bytes of each collective operation in `hlo_text`."""
    return [
        sum(
            int(bit_count or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bit_count, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result_type)
        )
        for result_type in _COLLECTIVE.findall(hlo_text)
    ]


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--devices", "simulated_device_count", default=8, show_default=True, help="Devices to compile for.")
@click.option("--per-device", "device_batch_size", default=256, show_default=True, help="Batch size per device.")
@click.option("--teraflops", default=20.0, show_default=True, help="Assumed TFLOP/s of one device.")
@click.option("--memory-gbps", default=1500.0, show_default=True, help="Assumed memory bandwidth in GB/s.")
@click.option("--link-gbps", default=50.0, show_default=True, help="Assumed interconnect bandwidth in GB/s.")
@click.option("--hop-us", default=5.0, show_default=True, help="Assumed latency per hop in microseconds.")
def main(
    models: tuple[str, ...],
    simulated_device_count: int,
    device_batch_size: int,
    teraflops: float,
    memory_gbps: float,
    link_gbps: float,
    hop_us: float,
) -> None:
    """Estimate the speedup of training MODELS on 8 and 64 devices.

    The estimate assumes that a step is compute-bound or memory-bound, and that collectives do not overlap with it.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", simulated_device_count)
    from benchmarks.gpu_programs import lower_block
    from posejax import methods
    from posejax.config.overrides import resolve_config

    rows = []
    for name in models:
        config = resolve_config({"model.name": name, "batch_size": simulated_device_count * device_batch_size})
        model = methods.build_model(config.model, 3)
        # Select the accelerator branch of each platform-dependent operation.
        with mock.patch("jax.lax.platform_dependent", lambda *operands, default, **_: default(*operands)):
            lowered = lower_block(model.stages[0], model, config, jax.devices(), 1)
        # Disable YNN fusions: XLA's cost analysis omits the FLOPs that it delegates to that CPU library.
        compiled = lowered.compile({"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 0})
        cost, collective_sizes = compiled.cost_analysis(), parse_collective_sizes(compiled.as_text())
        flop_count, accessed_bytes = cost["flops"], cost["bytes accessed"]
        collective_count, reduced_bytes = len(collective_sizes), sum(collective_sizes)
        compute_seconds = max(flop_count / teraflops / 1e12, accessed_bytes / memory_gbps / 1e9)
        row = [name, f"{flop_count / 1e9:.1f}", f"{accessed_bytes / 1e9:.2f}"]
        row += [str(collective_count), f"{reduced_bytes / 1e6:.1f}"]
        for device_count in (8, 64):
            transfer_seconds = 2 * (device_count - 1) / device_count * reduced_bytes / link_gbps / 1e9
            latency_seconds = collective_count * 2 * math.log2(device_count) * hop_us / 1e6
            communication_seconds = transfer_seconds + latency_seconds
            row.append(f"{device_count * compute_seconds / (compute_seconds + communication_seconds):.1f}x")
        rows.append(row)
    title = f"Estimated throughput relative to one device, at {device_batch_size} examples per device"
    header = ["Model", "GFLOP per device", "GB accessed", "Collectives", "MB reduced", "8 devices", "64 devices"]
    click.echo(Table(title, header, rows).to_markdown())


if __name__ == "__main__":
    main()
