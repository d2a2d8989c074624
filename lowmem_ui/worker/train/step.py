"""The gradients of one step, layer by layer.

All the micro-batches of a wave pass through a layer before the next layer's turn, so one fetch serves them all.
The loss is divided by the learned tokens of the whole step, so every layout gives the same gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import pad_sequence

from lowmem_ui.data.tokens import IGNORED, Row
from lowmem_ui.plan.layout import Layout, waves
from lowmem_ui.worker.model.adapter import Adapter, dropout_keys
from lowmem_ui.worker.model.passes import LayerCall, Passes
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.train.loss import score


@dataclass
class _Trace:
    """What a micro-batch leaves at a layer for the way back: its input, and its graph if there was room."""

    hidden: torch.Tensor
    weights: torch.Tensor | None = None
    output: torch.Tensor | None = None


@dataclass
class _MicroBatch:
    input_ids: torch.Tensor
    positions: torch.Tensor  # Flat positions that predict a learned token.
    targets: torch.Tensor
    dropout_keys: torch.Tensor | None
    calls: list[LayerCall]
    flow: torch.Tensor  # Hidden states on the way up, their gradient on the way down.
    traces: list[_Trace] = field(default_factory=list)


class Stepper:
    def __init__(
        self,
        model: StreamedModel,
        adapter: Adapter,
        layout: Layout,
        rope_threshold: int | None,
        between_layers: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_layers` may raise to abandon a step, which changes nothing but the gradients."""
        self.model, self.adapter, self.between_layers = model, adapter, between_layers
        self._rope_threshold = rope_threshold
        self._device = model.device.torch_device
        self.arrange(layout)
        adapter.bind(0, self._weights(0))  # Taking the model apart runs its first layer once.
        self._passes = Passes(model)
        adapter.unbind()

    def arrange(self, layout: Layout) -> None:
        self.layout = layout
        if layout.adapter_home != "vram":
            self.adapter.move(self.model.device.place(layout.adapter_home))
        self.model.arrange(layout)
        self.adapter.move(self.model.device.place(layout.adapter_home))

    def gradients(self, rows: Sequence[Row], *, dropout_seed: list[int] | None = None, scale: float = 1.0) -> float:
        """Set the adapter's gradients to `scale` times those of the rows' mean loss, and return that loss."""
        for state in self.adapter.layers:
            state.gradients.zero_()
        num_learned = sum(row.num_learned for row in rows)
        return self._summed_loss(rows, dropout_seed, scale / num_learned) / num_learned

    def loss(self, rows: Sequence[Row]) -> float:
        return self._summed_loss(rows, None, None) / sum(row.num_learned for row in rows)

    def _summed_loss(self, rows: Sequence[Row], dropout_seed: list[int] | None, token_weight: float | None) -> float:
        total = 0.0
        try:
            for wave in waves([len(row.input_ids) for row in rows], self.layout, self._rope_threshold):
                total += self._run_wave([[rows[i] for i in group] for group in wave], dropout_seed, token_weight)
        finally:
            self.adapter.unbind()
            self.adapter.drop_by(None)
        return total

    def _run_wave(self, groups: list[list[Row]], dropout_seed: list[int] | None, token_weight: float | None) -> float:
        learn = token_weight is not None
        self.model.expect_pass(backward=learn)
        wave = [self._micro_batch(rows, dropout_seed) for rows in groups]
        layers = range(len(self.model.layers))
        for index in layers:
            self._forward(index, wave, learn)
        loss = self._through_head(wave, token_weight)
        if learn:
            for index in reversed(layers):
                self._backward(index, wave)
        return loss.item()

    def _micro_batch(self, rows: list[Row], dropout_seed: list[int] | None) -> _MicroBatch:
        def padded(values: list[torch.Tensor], filler: int = 0) -> torch.Tensor:
            return pad_sequence(values, batch_first=True, padding_value=filler)

        input_ids = padded([torch.tensor(row.input_ids, dtype=torch.long) for row in rows]).to(self._device)
        labels = padded([torch.tensor([*row.labels[1:], IGNORED], dtype=torch.long) for row in rows], IGNORED).flatten()
        positions = (labels != IGNORED).nonzero()[:, 0]
        keys = None
        if dropout_seed is not None:
            keys = padded([dropout_keys([*dropout_seed, row.number], len(row.input_ids)) for row in rows]).to(
                self._device
            )
        hidden, calls = self._passes.before_layers(input_ids)
        return _MicroBatch(
            input_ids, positions.to(self._device), labels[positions].to(self._device), keys, calls, hidden
        )

    def _forward(self, index: int, wave: list[_MicroBatch], learn: bool) -> None:
        self.between_layers()
        weights = self._weights(index)
        keeps_graph = learn and index >= len(self.model.layers) - self.layout.kept_layers
        for batch in wave:
            if keeps_graph:
                trace = self._with_graph(index, batch, batch.flow, weights)
                assert trace.output is not None
                batch.traces.append(trace)
                batch.flow = trace.output.detach()
                continue
            if learn:
                batch.traces.append(_Trace(batch.flow.to(self.model.device.place(self.layout.inputs_home))))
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
                    self._passes.after_layers(batch.input_ids, batch.flow)
                    .flatten(0, 1)
                    .index_select(0, batch.positions)
                    for batch in wave
                ]
            )
        targets = torch.cat([batch.targets for batch in wave])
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
            if trace.output is None:
                trace = self._with_graph(index, batch, trace.hidden.to(self._device), weights)
            sources: list[torch.Tensor] = [trace.weights, trace.hidden] if index else [trace.weights]  # type: ignore[list-item]
            found = torch.autograd.grad(trace.output, sources, batch.flow)  # type: ignore[arg-type]
            total += found[0]
            batch.flow = found[-1]
        self.adapter.unbind(index)
        gradients = self.adapter.layers[index].gradients
        gradients += total.to(gradients.device)

    def _with_graph(self, index: int, batch: _MicroBatch, hidden: torch.Tensor, weights: torch.Tensor) -> _Trace:
        # Nothing below the first layer is trained, so its input needs no gradient.
        hidden, weights = hidden.detach().requires_grad_(index > 0), weights.detach().requires_grad_()
        with torch.enable_grad():
            return _Trace(hidden, weights, self._call(index, batch, hidden, weights))

    def _call(self, index: int, batch: _MicroBatch, hidden: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.adapter.bind(index, weights)
        self.adapter.drop_by(batch.dropout_keys)
        return batch.calls[index](hidden)

    def _weights(self, index: int) -> torch.Tensor:
        return self.adapter.layers[index].weights.to(self._device).to(self.model.dtype)
