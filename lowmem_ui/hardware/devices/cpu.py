"""The CPU, which every machine has and every other device falls back to."""

from lowmem_ui.hardware.devices.kind import Compute, DeviceKind, DeviceReading
from lowmem_ui.hardware.libraries import torch_has_cuda


class Cpu(DeviceKind):
    name, home, is_cpu, has_streams = "cpu", "ram", True, False
    runtime_ram_bytes = 800_000_000 if torch_has_cuda() else 474_000_000
    first_step_ram_bytes = 60_000_000
    flops, decode_seconds_per_weight = 100e9, 1.5e-9
    largest_micro_batch, most_generated_rows = 1024, 64
    # A CPU is quickest on blocks that stay in its cache.
    block_sizes = ((2**22, 2**21), (2**20, 2**19))
    export_block_weights = 2**18

    def usable(self) -> list[DeviceReading]:
        return [DeviceReading(self, 0, "CPU", "", has_bf16=False)]

    def likely_compute(self, device: DeviceReading) -> Compute:
        return "fp32"  # Most CPUs emulate 16-bit arithmetic, many times slower.

    def can_share_key_heads(self, compute: Compute, *, with_mask: bool = False) -> bool:
        return True


(CPU,) = Cpu().usable()
