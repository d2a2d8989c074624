"""A kind of device that the product lacks: one that computes in the machine's RAM, as Apple's do."""

from lowmem_ui.hardware.devices.kind import DeviceKind, DeviceReading


class Shared(DeviceKind):
    name, home, has_streams = "sim", "ram", False

    def usable(self):
        return [DeviceReading(self, 0, "Simulated chip", "chip", has_bf16=True)]
