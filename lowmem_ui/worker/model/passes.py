"""A model's forward pass taken apart: before the layers, after them, and after the head.

Each part is the model's own code, run with the other parts stubbed out. So masks, positions, final norms and soft
caps are right for any family, with no copy of them here.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from lowmem_ui.worker.model.packing import Packing, allow_packing
from lowmem_ui.worker.model.streamed import FileModel


@dataclass(frozen=True)
class LayerCall:
    """What the model passes to one layer beside the hidden states."""

    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        output = self.layer(hidden, *self.args, **self.kwargs)
        return output if isinstance(output, torch.Tensor) else output[0]


class _EarlyExit(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


def _exit_with(value: Any) -> NoReturn:
    raise _EarlyExit(value)


class Passes:
    def __init__(self, model: FileModel) -> None:
        allow_packing()
        self._model = model
        self._decoder = model.module.get_submodule(model.skeleton.stack_name.rpartition(".")[0])
        self._probe = torch.zeros(1, 2, dtype=torch.long, device=model.device.torch_device)
        with torch.no_grad():
            output = self._output_of(model.layers[0], [])
            self._num_extra_outputs = None if isinstance(output, torch.Tensor) else len(output) - 1
            skipped = [(layer, lambda hidden, *_, **__: self._as_layer_output(hidden)) for layer in model.layers]
            self._decoder_output = self._output_of(self._decoder, skipped)
            logits = torch.linspace(-200, 200, 64).view(2, -1).to(model.device.torch_device)
            self.changes_logits = not torch.equal(self.after_head(logits.clone()), logits)

    def before_layers(
        self, input_ids: torch.Tensor, packing: Packing | None = None
    ) -> tuple[torch.Tensor, list[LayerCall]]:
        """The first layer's input, and the call to make for each layer."""
        calls: list[LayerCall] = []
        inputs: list[torch.Tensor] = []

        def record(layer: nn.Module, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            calls.append(LayerCall(layer, args, {**kwargs, "packing": packing} if packing else kwargs))
            inputs.append(hidden)
            return _exit_with(inputs[0]) if len(calls) == len(self._model.layers) else self._as_layer_output(hidden)

        stubs: list[Any] = [(layer, partial(record, layer)) for layer in self._model.layers]
        with torch.no_grad():
            return self._run(input_ids, stubs, **({"position_ids": packing.position_ids} if packing else {})), calls

    def after_layers(self, input_ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The head's input, given the last layer's output."""
        stubs: list[Any] = [(layer, lambda *_, **__: self._as_layer_output(hidden)) for layer in self._model.layers]
        return self._run(input_ids, [*stubs, (self._model.skeleton.head, _exit_with)])  # type: ignore[no-any-return]

    def after_head(self, logits: torch.Tensor) -> torch.Tensor:
        """Scaling and soft caps, on any block of the head's output."""
        stubs: list[Any] = [
            (self._decoder, lambda *_, **__: self._decoder_output),
            (self._model.skeleton.head, lambda _: logits[None]),
        ]
        return self._run(self._probe, stubs).logits[0]  # type: ignore[no-any-return]

    def _as_layer_output(self, hidden: torch.Tensor) -> Any:
        return hidden if self._num_extra_outputs is None else (hidden, *[None] * self._num_extra_outputs)

    def _output_of(self, module: nn.Module, stubs: list[Any]) -> Any:
        with module.register_forward_hook(lambda _module, _inputs, output: _exit_with(output)):
            return self._run(self._probe, stubs)

    def _run(self, input_ids: torch.Tensor, stubs: list[tuple[nn.Module, Callable[..., Any]]], **inputs: Any) -> Any:
        # Rows are padded on the right, where a causal model cannot see it, so they need no attention mask.
        with _stubbed(stubs):
            try:
                return self._model.module(input_ids=input_ids, use_cache=False, **inputs)
            except _EarlyExit as early:
                return early.value


@contextlib.contextmanager
def _stubbed(stubs: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, stub in stubs:
            module.__dict__["forward"] = stub
            undo.callback(module.__dict__.pop, "forward")
        yield
