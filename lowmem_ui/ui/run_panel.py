"""Watching a run, steering it and exporting it. All that it shows comes from the run's folder."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import PurePath
from typing import Any

import gradio as gr

from lowmem_ui.ui import drawing
from lowmem_ui.ui.wiring import PRIVATELY, QUIETLY, expected_errors

LIVE_STATES = ("starting", "running", "waiting")
_RESUMABLE_STATES = ("stopped", "interrupted", "failed")


class RunPanel:
    def __init__(self, api: Any) -> None:
        self._api = api
        gr.HTML("<h2>Run</h2>")
        # Custom values are allowed, or a tab left open over a restart of the app would have its run rejected.
        self.choice = gr.Dropdown(
            [], value=None, label="Run", show_label=False, container=False, allow_custom_value=True
        )
        status = gr.HTML(elem_id="lowmem-status")
        with gr.Row():
            self._stop = gr.Button("Stop", interactive=False, min_width=90)
            self._resume = gr.Button("Resume", interactive=False, min_width=90)
            self._export = gr.Button("Export merged model", interactive=False, min_width=230, scale=2)
        self._message = gr.HTML(elem_id="lowmem-run-message")
        gauge = api.gauge()
        meters = {"vram": max(gauge["cards"], key=lambda card: card["total_bytes"], default=None), "ram": gauge["ram"]}
        self._most_gb = {pool: round(meter["total_bytes"] / 1e9, 1) for pool, meter in meters.items() if meter}
        self._sliders = {
            pool: gr.Slider(0.1, most, most, step=0.1, label=f"{pool.upper()} this run may use (GB)")
            for pool, most in self._most_gb.items()
        }
        self.live_parts = [status, self._stop, self._resume, self._export]

    def wire(self, blocks: Any) -> None:
        blocks.load(lambda: self.choices(), None, [self.choice], **QUIETLY)
        self.choice.change(self._budget, [self.choice], [self._message, *self._sliders.values()], **QUIETLY)
        actions = {self._stop: self._stopping, self._resume: self._resuming, self._export: self._exporting}
        for button, action in actions.items():
            button.click(self._explaining(action), [self.choice], [self._message], **PRIVATELY)
        for pool, slider in self._sliders.items():
            limiting = self._explaining(partial(self._limiting, pool))
            slider.release(limiting, [self.choice, slider], [self._message], trigger_mode="always_last", **PRIVATELY)

    def choices(self, selected: str | None = None) -> Any:
        folders = self._api.runs()
        choices = [(PurePath(folder).name, folder) for folder in folders]
        return gr.update(choices=choices, value=selected or next(iter(folders), None))

    def view(self, folder: str | None) -> list[Any]:
        """New values for `live_parts`."""
        try:
            status = self._api.status(folder) if folder else None
            html = drawing.status(status) if status else drawing.message("No run yet. Press Start to train the sample.")
        except expected_errors(self._api) as error:
            status, html = None, drawing.message(str(error), problem=True)
        state = status and status["state"]
        enabled = (state in LIVE_STATES, state in _RESUMABLE_STATES, bool(status and status["adapter"]))
        return [html, *(gr.update(interactive=each) for each in enabled)]

    def _budget(self, folder: str | None) -> list[Any]:
        try:
            budget = self._api.status(folder)["budget"] if folder else {}
        except expected_errors(self._api):
            budget = {}
        sizes = (budget[pool] / 1e9 if budget.get(pool) else most for pool, most in self._most_gb.items())
        return ["", *(round(size, 1) for size in sizes)]

    def _explaining(self, action: Callable[..., Iterator[str]]) -> Callable[..., Iterator[str]]:
        def handler(*values: Any) -> Iterator[str]:
            try:
                yield from map(drawing.message, action(*values))
            except expected_errors(self._api) as error:
                yield drawing.message(str(error), problem=True)

        return handler

    def _stopping(self, folder: str) -> Iterator[str]:
        yield "Saving and stopping..."
        self._api.stop(folder)
        yield ""

    def _resuming(self, folder: str) -> Iterator[str]:
        self._api.resume(folder)
        yield ""

    def _limiting(self, pool: str, folder: str | None, size_gb: float) -> Iterator[str]:
        if folder:
            self._api.limit(folder, **{pool: "auto" if size_gb >= self._most_gb[pool] - 0.05 else f"{size_gb}GB"})
        yield ""

    def _exporting(self, folder: str) -> Iterator[str]:
        lines = ["Starting the export..."]
        # On a thread of its own, so that closing the page does not cancel it.
        pool = ThreadPoolExecutor(1)
        export = pool.submit(
            self._api.export,
            folder,
            on_progress=lambda title, done, total: lines.append(f"{title}: {done / total:.0%}"),
        )
        pool.shutdown(wait=False)
        while not export.done():
            yield lines[-1]
            wait([export], timeout=0.5)
        yield f"The merged model is in {export.result()}"
