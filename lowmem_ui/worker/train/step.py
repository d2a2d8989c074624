"""The gradients of one step, layer by layer.

All the micro-batches of a wave pass through a layer before the next layer's turn, so one fetch serves them all.
A row's weight does not depend on the rows beside it in a wave, so every layout gives the same gradients.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from lowmem_ui import system
from lowmem_ui.data.tokens.rows import Row
from lowmem_ui.plan.batching import Batching
from lowmem_ui.plan.layout import Layout
from lowmem_ui.worker.model.adapter import Adapter
from lowmem_ui.worker.model.passes import Flow, LayerCall, Passes
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.train.activations import ActivationStore
from lowmem_ui.worker.train.loss import score
from lowmem_ui.worker.train.micro_batch import Tokens, for_rows

Weigh = Callable[[torch.Tensor], torch.Tensor]  # From the losses of rows to their weights.


@dataclass
class _Graph:
    inputs: Flow
    weights: torch.Tensor
    outputs: Flow


@dataclass
class _Replay:
    inputs: Callable[[], Flow]
    last_matrix: object


@dataclass
class _MicroBatch:
    tokens: Tokens
    calls: list[LayerCall]
    flow: Flow | None  # On the way up.
    gradients: Sequence[torch.Tensor | None] = ()  # Of the flow's tensors, on the way down.
    # What it leaves at each layer for the way back: its graph if there was room, or else what makes it again.
    traces: list[_Graph | _Replay] = field(default_factory=list)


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
        adapter.bind(0, adapter.values(0))  # Taking the model apart runs its first layer once.
        self._passes = Passes(model)
        adapter.unbind()

    def arrange(self, layout: Layout) -> None:
        self.layout = layout
        system.keep_freed_memory(2**28 if layout.is_roomy and self.model.device.kind.is_cpu else system.LEAN_HEAP_BYTES)
        if layout.adapter_home != "vram":
            self.adapter.move(self.model.device.place(layout.adapter_home))
        self.model.arrange(layout)
        self.adapter.move(self.model.device.place(layout.adapter_home))

    def gradients(self, rows: Sequence[Row], *, dropout_seed: list[int] | None = None, scale: float = 1.0) -> float:
        """Set the adapter's gradients to `scale` times those of the rows' mean loss, and return that loss."""
        num_learned = sum(row.num_learned for row in rows)
        return self.losses(rows, dropout_seed, scale / num_learned).sum().item() / num_learned

    def losses(
        self, rows: Sequence[Row], dropout_seed: list[int] | None = None, weight: float | Weigh | None = None
    ) -> torch.Tensor:
        """Each row's summed loss. With a weight, also sets the adapter's gradients to those of the weighted sum."""
        batching = for_rows(self.batching, rows, with_dropout=dropout_seed is not None)
        lengths = [len(row.input_ids) for row in rows]
        waves = batching.waves(lengths, self.layout.wave_tokens, self.layout.micro_batch_tokens)
        losses = torch.zeros(len(rows), dtype=torch.float64)
        weights = None if weight is None or callable(weight) else torch.full_like(losses, weight)
        if callable(weight) and len(waves) > 1:  # The first wave's weights may depend on the last one's losses.
            weights = weight(self.losses(rows, dropout_seed))
        if weight is not None:
            for state in self.adapter.layers:
                state.gradients.zero_()
        try:
            for wave in waves:
                numbers = [number for group in wave for number in group]

                def on_losses(found: torch.Tensor, numbers: list[int] = numbers) -> torch.Tensor | None:
                    losses[numbers] = found
                    chosen = weight(losses) if callable(weight) and weights is None else weights
                    return None if chosen is None else chosen[numbers]

                groups = [Tokens.of([rows[i] for i in group], batching, dropout_seed, self._device) for group in wave]
                with closing(ActivationStore(self.model.device, self.layout.inputs_home)) as store:
                    self._run_wave(groups, None if weight is None else store, on_losses)
        finally:
            self.adapter.unbind()
            self.adapter.drop_by(None)
        return losses

    def _run_wave(
        self,
        groups: list[Tokens],
        store: ActivationStore | None,
        on_losses: Callable[[torch.Tensor], torch.Tensor | None],
    ) -> None:
        """With a shelf there is a way back, and `on_losses` returns the rows' weights."""
        self.model.expect_pass(backward=store is not None)
        wave = [self._micro_batch(tokens) for tokens in groups]
        # Nothing below the first adapted layer is trained, so nothing there needs a gradient.
        first, num_layers = self.adapter.first_layer, len(self.model.layers)
        for index in range(num_layers):
            self._forward(index, wave, store if index >= first else None)
        self._through_head(wave, on_losses, learn=store is not None)
        for index in reversed(range(first, num_layers)) if store else ():
            self._backward(index, wave)

    def _micro_batch(self, tokens: Tokens) -> _MicroBatch:
        flow, calls = self._passes.before_layers(tokens.input_ids, tokens.packing)
        return _MicroBatch(tokens, calls, flow)

    def _forward(self, index: int, wave: list[_MicroBatch], store: ActivationStore | None) -> None:
        self.between_layers()
        weights = self.adapter.values(index)
        keeps_graph = store and index >= len(self.model.layers) - self.layout.kept_layers
        for batch in wave:
            assert batch.flow
            if keeps_graph:
                trace = self._with_graph(index, batch, batch.flow, weights)
                batch.traces.append(trace)
                batch.flow = trace.outputs.detached()
                continue
            inputs = store and _stored(batch.flow, store)
            with torch.no_grad():
                batch.flow = self._call(index, batch, batch.flow, weights)
            if inputs:
                batch.traces.append(_Replay(inputs, self.model.shortcut.latest))
        self.adapter.unbind(index)

    def _through_head(
        self, wave: list[_MicroBatch], on_losses: Callable[[torch.Tensor], torch.Tensor | None], *, learn: bool
    ) -> None:
        tops = [batch.flow.hidden.requires_grad_(learn) for batch in wave if batch.flow]
        with torch.set_grad_enabled(learn):
            hidden = torch.cat(
                [
                    self._passes.after_layers(tokens.input_ids, top).flatten(0, 1).index_select(0, tokens.positions)
                    for tokens, top in zip((batch.tokens for batch in wave), tops, strict=True)
                ]
            )
        targets = torch.cat([batch.tokens.targets for batch in wave])
        losses, gradients = score(
            self.model, self._passes, hidden.detach(), targets, self.layout.logit_block, learn=learn
        )
        counts = [count for batch in wave for count in batch.tokens.num_learned]
        weights = on_losses(torch.stack([row.sum() for row in losses.cpu().double().split(counts)]))
        if weights is not None:
            gradients *= weights.float().repeat_interleave(torch.tensor(counts))[:, None].to(self._device)
            for batch, gradient in zip(
                wave, torch.autograd.grad(hidden, tops, gradients.to(hidden.dtype)), strict=True
            ):
                batch.flow, batch.gradients = None, [gradient]

    def _backward(self, index: int, wave: list[_MicroBatch]) -> None:
        self.between_layers()
        weights = self.adapter.values(index)
        total = torch.zeros_like(weights, dtype=torch.float32)
        for batch in wave:
            trace = batch.traces.pop()
            if isinstance(trace, _Replay):
                call_layer = partial(self._with_graph, index, batch, trace.inputs(), weights)
                trace = self.model.shortcut.recompute(call_layer, trace.last_matrix)
            own, *batch.gradients = _gradients(trace, batch.gradients)
            total += 0 if own is None else own
        self.adapter.unbind(index)
        gradients = self.adapter.layers[index].gradients
        gradients += total.to(gradients.device)

    def _with_graph(self, index: int, batch: _MicroBatch, flow: Flow, weights: torch.Tensor) -> _Graph:
        flow, weights = flow.detached(requires_grad=index > self.adapter.first_layer), weights.detach().requires_grad_()
        with torch.enable_grad():
            return _Graph(flow, weights, self._call(index, batch, flow, weights))

    def _call(self, index: int, batch: _MicroBatch, flow: Flow, weights: torch.Tensor) -> Flow:
        self.adapter.bind(index, weights)
        self.adapter.drop_by(batch.tokens.dropout_keys)
        return batch.calls[index](flow)


def _stored(flow: Flow, store: ActivationStore) -> Callable[[], Flow]:
    """Only the hidden states move. The rest is mostly the same tensors from layer to layer."""
    fetch, rest = store.put(flow.hidden), replace(flow, hidden=torch.empty(0))
    return lambda: replace(rest, hidden=fetch())


def _gradients(graph: _Graph, of_outputs: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """Of the adapter's weights, then of the layer's inputs. The last layer has one only for its hidden states."""
    pairs = zip(graph.outputs.tensors(), of_outputs, strict=False)
    known = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
    if not known:
        return [None]
    inputs = [graph.weights, *(each for each in graph.inputs.tensors() if each.requires_grad)]
    outputs, gradients = zip(*known, strict=True)
    return torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
