"""The sliders for a run's memory. They show its stored budget, whoever has changed that."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.wiring import Page, Values

if TYPE_CHECKING:
    from lowmem_ui.api.machine import Gauge
    from lowmem_ui.runs.status import Status

_LEAST_GB = {"vram": 0, "ram": 0.1}


class BudgetPanel:
    def __init__(self, page: Page, gauge: Gauge) -> None:
        self._page = page
        meters = {"vram": max(gauge["cards"], key=lambda card: card["total_bytes"], default=None), "ram": gauge["ram"]}
        self._most_gb = {pool: round(meter["total_bytes"] / 1e9, 1) for pool, meter in meters.items() if meter}
        with gr.Row():
            self._sliders = {
                pool: gr.Slider(
                    _LEAST_GB[pool],
                    most,
                    most,
                    step=0.1,
                    label=f"{pool.upper()} this run may use (GB)",
                    interactive=False,
                    elem_id=f"lowmem-budget-{pool}",
                    elem_classes="lowmem-budget",
                )
                for pool, most in self._most_gb.items()
            }
        self.outputs = list(self._sliders.values())

    def draw(self, run: Status | None) -> Values:
        updates = {}
        for pool, slider in self._sliders.items():
            size = run and run["budget"][pool]
            limit_gb = round(size / 1e9, 3) if isinstance(size, int) else None
            updates[slider] = gr.update(
                value=self._most_gb[pool] if limit_gb is None else limit_gb,
                info="No limit: it uses what is free." if limit_gb is None else f"The limit is {limit_gb:g} GB.",
                interactive=run is not None,
            )
        return updates

    def wire(self, problem: Any) -> None:
        for pool in self._sliders:
            moved = self._page.action(f"limit-{pool}")
            limit = partial(self._limit, pool, moved, problem)
            self._page.on(
                moved.change, limit, [moved], self.outputs, problem, trigger_mode="always_last", then_poll=True
            )

    def _limit(self, pool: str, moved: Any, problem: Any, values: Values) -> Values:
        api, (folder, typed) = self._page.api, values[moved]
        if typed:  # An emptied box only gets its value back.
            size_gb = max(float(typed), _LEAST_GB[pool])
            api.limit(folder, **{pool: "auto" if size_gb >= self._most_gb[pool] else round(size_gb * 1e9)})
        return {**self.draw(api.overview(values[self._page.run])["status"]), problem: ""}
