"""The gradients of one step, layer by layer.

All the micro-batches of a wave pass through a layer before the next layer's turn, so one fetch serves them all.
The loss is divided by the learned tokens of the whole step, so every layout gives the same gradients.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import torch

from lowmem_ui import system
from lowmem_ui.data.tokens import Row
from lowmem_ui.plan.batching import Batching
from lowmem_ui.plan.layout import Layout
from lowmem_ui.worker.model.adapter import Adapter
from lowmem_ui.worker.model.passes import LayerCall, Passes
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.train.loss import score
from lowmem_ui.worker.train.micro_batch import Tokens, for_rows
from lowmem_ui.worker.train.shelf import Shelf


@dataclass
class _Graph:
    hidden: torch.Tensor
    weights: torch.Tensor
    output: torch.Tensor


@dataclass
class _MicroBatch:
    tokens: Tokens
    calls: list[LayerCall]
    flow: torch.Tensor  # Hidden states on the way up, their gradient on the way down.
    # What it leaves at each layer for the way back: its graph if there was room, or else a way to get its input.
    traces: list[_Graph | Callable[[], torch.Tensor]] = field(default_factory=list)


class Stepper:
    def __init__(
        self,
        model: StreamedModel,
        adapter: Adapter,
        layout: Layout,
        batching: Batching,
        between_layers: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_layers` may raise to abandon a step, which changes nothing but the gradients."""
        self.model, self.adapter, self.between_layers = model, adapter, between_layers
        self.batching = batching
        self._device = model.device.torch_device
        self.arrange(layout)
        adapter.bind(0, self._weights(0))  # Taking the model apart runs its first layer once.
        self._passes = Passes(model)
        adapter.unbind()

    def arrange(self, layout: Layout) -> None:
        self.layout = layout
        system.keep_freed_memory(
            2**28 if layout.is_roomy and self.model.device.home == "ram" else system.LEAN_HEAP_BYTES
        )
        if layout.adapter_home != "vram":
            self.adapter.move(self.model.device.place(layout.adapter_home))
        self.model.arrange(layout)
        self.adapter.move(self.model.device.place(layout.adapter_home))

    def gradients(self, rows: Sequence[Row], *, dropout_seed: list[int] | None = None, scale: float = 1.0) -> float:
        """Set the adapter's gradients to `scale` times those of the rows' mean loss, and return that loss."""
        num_learned = sum(row.num_learned for row in rows)
        return self.summed_loss(rows, dropout_seed, scale / num_learned) / num_learned

    def summed_loss(
        self, rows: Sequence[Row], dropout_seed: list[int] | None = None, token_weight: float | None = None
    ) -> float:
        """With a weight, also sets the adapter's gradients to that many times the sum's."""
        if token_weight is not None:
            for state in self.adapter.layers:
                state.gradients.zero_()
        total, batching = 0.0, for_rows(self.batching, rows, with_dropout=dropout_seed is not None)
        lengths = [len(row.input_ids) for row in rows]
        try:
            for wave in batching.waves(lengths, self.layout.wave_tokens, self.layout.micro_batch_tokens):
                groups = [Tokens.of([rows[i] for i in group], batching, dropout_seed, self._device) for group in wave]
                with closing(Shelf(self.model.device, self.layout.inputs_home)) as shelf:
                    total += self._run_wave(groups, shelf, token_weight)
        finally:
            self.adapter.unbind()
            self.adapter.drop_by(None)
        return total

    def _run_wave(self, groups: list[Tokens], shelf: Shelf, token_weight: float | None) -> float:
        learn = token_weight is not None
        self.model.expect_pass(backward=learn)
        wave = [self._micro_batch(tokens) for tokens in groups]
        layers = range(len(self.model.layers))
        for index in layers:
            self._forward(index, wave, shelf if learn else None)
        loss = self._through_head(wave, token_weight)
        if learn:
            for index in reversed(layers):
                self._backward(index, wave)
        return loss.item()

    def _micro_batch(self, tokens: Tokens) -> _MicroBatch:
        hidden, calls = self._passes.before_layers(tokens.input_ids, tokens.packing)
        return _MicroBatch(tokens, calls, hidden)

    def _forward(self, index: int, wave: list[_MicroBatch], shelf: Shelf | None) -> None:
        self.between_layers()
        weights = self._weights(index)
        keeps_graph = shelf and index >= len(self.model.layers) - self.layout.kept_layers
        for batch in wave:
            if keeps_graph:
                trace = self._with_graph(index, batch, batch.flow, weights)
                batch.traces.append(trace)
                batch.flow = trace.output.detach()
                continue
            if shelf:
                batch.traces.append(shelf.put(batch.flow))
            with torch.no_grad():
                batch.flow = self._call(index, batch, batch.flow, weights)
        self.adapter.unbind(index)

    def _through_head(self, wave: list[_MicroBatch], token_weight: float | None) -> torch.Tensor:
        """The wave's summed loss. With a weight, each micro-batch's flow turns into its gradient."""
        learn = token_weight is not None
        with torch.set_grad_enabled(learn):
            tops = [batch.flow.requires_grad_(learn) for batch in wave]
            hidden = torch.cat(
                [
                    self._passes.after_layers(batch.tokens.input_ids, batch.flow)
                    .flatten(0, 1)
                    .index_select(0, batch.tokens.positions)
                    for batch in wave
                ]
            )
        targets = torch.cat([batch.tokens.targets for batch in wave])
        losses, gradients = score(
            self.model, self._passes, hidden.detach(), targets, self.layout.logit_block, learn=learn
        )
        if token_weight is not None:
            flows = torch.autograd.grad(hidden, tops, gradients.mul_(token_weight).to(hidden.dtype))
            for batch, flow in zip(wave, flows, strict=True):
                batch.flow = flow
        return losses.sum()

    def _backward(self, index: int, wave: list[_MicroBatch]) -> None:
        self.between_layers()
        weights = self._weights(index)
        total = torch.zeros_like(weights, dtype=torch.float32)
        for batch in wave:
            trace = batch.traces.pop()
            if not isinstance(trace, _Graph):
                trace = self._with_graph(index, batch, trace(), weights)
            found = torch.autograd.grad(trace.output, [trace.weights, trace.hidden][: 2 if index else 1], batch.flow)
            total += found[0]
            batch.flow = found[-1]
        self.adapter.unbind(index)
        gradients = self.adapter.layers[index].gradients
        gradients += total.to(gradients.device)

    def _with_graph(self, index: int, batch: _MicroBatch, hidden: torch.Tensor, weights: torch.Tensor) -> _Graph:
        # Nothing below the first layer is trained, so its input needs no gradient.
        hidden, weights = hidden.detach().requires_grad_(index > 0), weights.detach().requires_grad_()
        with torch.enable_grad():
            return _Graph(hidden, weights, self._call(index, batch, hidden, weights))

    def _call(self, index: int, batch: _MicroBatch, hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.adapter.bind(index, weights)
        self.adapter.drop_by(batch.tokens.dropout_keys)
        return batch.calls[index](hidden)

    def _weights(self, index: int) -> torch.Tensor:
        return self.adapter.layers[index].weights.to(self._device).to(self.model.dtype)
