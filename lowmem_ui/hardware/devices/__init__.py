"""One description for each kind of device that can compute."""

from lowmem_ui.hardware.devices.cuda import Cuda
from lowmem_ui.hardware.devices.kind import DeviceKind, DeviceReading

ACCELERATORS: list[DeviceKind] = [Cuda()]


def usable_accelerators() -> list[DeviceReading]:
    """Every device other than the CPU that torch sees."""
    return [device for kind in ACCELERATORS for device in kind.usable()]
