"""Models that hold none of their frozen weights. Calling one, or its `generate`, works as with any other."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.estimate import can_share_key_heads
from lowmem_ui.plan.layout import Home, Layout
from lowmem_ui.plan.settings import Quant
from lowmem_ui.worker.device import DTYPES, Device
from lowmem_ui.worker.model.frozen import FrozenWeight, Matrix, Supply
from lowmem_ui.worker.model.skeleton import Skeleton, allow_shared_key_heads, read_config
from lowmem_ui.worker.weights.homes import Bundle, Homes
from lowmem_ui.worker.weights.quantise import quantised
from lowmem_ui.worker.weights.stored import Plain, Stored, Weight, find_stored

_Slices = list[tuple[Stored, Bundle]]


class FileModel:
    """Reads a block of a matrix from its file at each use, which suits a single pass in the least memory."""

    def __init__(self, config: Any, device: Device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        compute = next(name for name, kind in DTYPES.items() if kind == dtype)
        allow_shared_key_heads(can_share_key_heads(device.home == "vram", compute))
        self.skeleton = Skeleton(config, dtype)
        self.module, self.layers = self.skeleton.module, self.skeleton.layers
        self._supply = Supply(Homes(device), device.torch_device, dtype)

    def install(self, weights: Mapping[str, Weight], slices: Mapping[str, _Slices] | None = None) -> None:
        """`weights` go by the model's own names. Matrices become handles; the rest is small, and is read now."""
        for name, weight in weights.items():
            self._install(name, weight, (slices or {}).get(name, []))
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.to(self.device.torch_device)

    def _install(self, name: str, weight: Weight, slices: _Slices) -> None:
        owner_name, _, attribute = name.rpartition(".")
        owner = self.module.get_submodule(owner_name)
        expected = getattr(owner, attribute)
        is_parameter = attribute in owner._parameters
        value: Any
        if is_parameter and len(weight.shape) > 1:
            transposed = weight.is_quantised and self.skeleton.linears.get(owner_name, False)
            value = FrozenWeight(Matrix(weight, slices, self._supply), transposed)
        else:
            value = weight.read_whole().to(self.device.torch_device, expected.dtype)
        if value.shape != expected.shape:
            raise InputError(
                f"{name} is {tuple(value.shape)} in the model's files and {tuple(expected.shape)} by its config.json. "
                "They belong to different models; download the model again."
            )
        (owner._parameters if is_parameter else owner._buffers)[attribute] = value


class StreamedModel(FileModel):
    """Keeps each layer in the home that a layout gives it."""

    def __init__(
        self,
        base: Base,
        quant: Quant,
        device: Device,
        dtype: torch.dtype,
        on_quantising: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        super().__init__(read_config(base.folder), device, dtype)
        weights = self._weights_by_name(base, quant, on_quantising)
        matrices = {name: stored for name, stored in weights.items() if len(stored.shape) > 1}
        slices: dict[str, _Slices] = {}
        self._layer_bundles: list[Bundle] = []
        for index in range(len(self.layers)):
            names = [name for name in matrices if name.startswith(f"{self.skeleton.stack_name}.{index}.")]
            self._layer_bundles.append(Bundle(matrices[name] for name in names))
            slices |= {name: [(matrices[name], self._layer_bundles[-1])] for name in names}
        head_name = self.skeleton.weight_name(self.skeleton.head)
        slices[head_name] = self._slice_head(matrices[head_name])
        self._head_bundles = [bundle for _, bundle in slices[head_name]]
        self.install(weights, slices)
        self.head: Matrix = self.skeleton.head.weight.matrix

    def arrange(self, layout: Layout) -> None:
        homes: dict[Bundle, Home] = dict(zip(self._layer_bundles, layout.homes, strict=True))
        homes |= dict.fromkeys(self._head_bundles, layout.head_home)
        self._supply.block_weights = layout.block_weights
        self._supply.homes.arrange(homes, read_ahead=layout.read_ahead)

    def expect_pass(self, *, backward: bool) -> None:
        """Start reading ahead for one pass up through the layers and the head, and perhaps back down."""
        down = self._layer_bundles[::-1] if backward else []
        self._supply.homes.expect([*self._layer_bundles, *self._head_bundles, *down])

    def expect_generation(self) -> None:
        self._supply.homes.expect(itertools.cycle([*self._layer_bundles, *self._head_bundles]))

    def _weights_by_name(self, base: Base, quant: Quant, on_progress: Callable[[int, int], None]) -> dict[str, Stored]:
        on_disk = find_stored(base.tensors())
        keys = self.skeleton.keys_on_disk(on_disk)
        linears = {keys[f"{name}.weight"]: transposed for name, transposed in self.skeleton.linears.items()}
        on_disk = quantised(
            on_disk, linears, quant, base.quantised_folder(quant), self.device.torch_device, on_progress
        )
        return {name: on_disk[key] for name, key in keys.items()}

    def _slice_head(self, head: Stored) -> _Slices:
        """The head can outweigh many layers, so it travels in slices that fit a layer's buffer."""
        if not isinstance(head, Plain):
            return [(head, Bundle([head]))]
        span = head.spans["weight"]
        layer_bytes = max(bundle.num_bytes for bundle in self._layer_bundles)
        step = max(layer_bytes * span.shape[0] // span.num_bytes // 64, 1) * 64
        pieces = [Plain.at(span.rows(start, start + step)) for start in range(0, span.shape[0], step)]
        return [(piece, Bundle([piece])) for piece in pieces]
