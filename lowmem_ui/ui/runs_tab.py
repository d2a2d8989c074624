"""Watching runs and steering them. All that is shown comes from the runs' folders."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gradio as gr

from lowmem_ui.ui.compare_panel import ComparePanel
from lowmem_ui.ui.consent import Consent
from lowmem_ui.ui.drawing import run as drawing
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.source_picker import SourcePicker
from lowmem_ui.ui.storage_panel import StoragePanel
from lowmem_ui.ui.wiring import Page, Values, visible_if
from lowmem_ui.words import in_words

_NONE = [("None", "")]
_FINISH_QUESTION = "Make the present step this run's result? It can then be trained further, but not resumed."


class RunsTab:
    def __init__(self, page: Page) -> None:
        self._page = page
        gauge = page.api.gauge()
        meters = {"vram": max(gauge["cards"], key=lambda card: card["total_bytes"], default=None), "ram": gauge["ram"]}
        self._most_gb = {pool: round(meter["total_bytes"] / 1e9, 1) for pool, meter in meters.items() if meter}
        with gr.Tab("Runs", id="runs") as self._tab:
            self._choice = gr.Dropdown(_NONE, value="", label="Run", filterable=False)
            self._status = gr.HTML(elem_id="lowmem-status")
            with gr.Row(elem_id="lowmem-run-buttons"):
                pause = "Pause and free the GPU" if gauge["cards"] else "Pause and free the memory"
                titles = {
                    "pause": pause,
                    "stop": "Stop",
                    "resume": "Resume",
                    "finish": "Finish now",
                    "keep": "Keep this step",
                    "chat": "Chat with it",
                    "export": "Export it",
                    "more": "Train more",
                }
                self._buttons = {
                    name: gr.Button(title, interactive=False, size="sm")
                    for name, title in {**titles, "delete": "Delete"}.items()
                }
            with gr.Row(visible=False, elem_classes="lowmem-banner") as self._confirming:
                self._question = gr.HTML()
                self._delete, self._finish = (
                    gr.Button(title, variant="stop", size="sm", scale=0, min_width=140)
                    for title in ("Delete for good", "End it here")
                )
                self._cancel = gr.Button("Cancel", size="sm", scale=0, min_width=100)
            self._losing_steps, self._changed_base = (
                Consent(page, "Finish without them"),
                Consent(page, "Go on with it"),
            )
            self._message = gr.HTML(elem_id="lowmem-run-message")
            self._charts = gr.HTML(elem_id="lowmem-charts")
            with gr.Row():
                self._sliders = {
                    pool: gr.Slider(
                        0 if pool == "vram" else 0.1,
                        most,
                        most,
                        step=0.1,
                        label=f"{pool.upper()} this run may use (GB)",
                    )
                    for pool, most in self._most_gb.items()
                }
            self._notes = gr.HTML(elem_id="lowmem-notes")
            self._samples = gr.HTML(elem_id="lowmem-samples")
            with gr.Accordion("Log", open=False):
                self._log = gr.HTML()
            with gr.Accordion("All runs", open=True):
                self._list = gr.HTML(elem_id="lowmem-runs")
            self._compare = ComparePanel(page)
            self._storage = StoragePanel(page)
        self.train_more = self._buttons["more"]
        self.chosen_parts = [page.run, self._choice, self._message, self._confirming, *self._sliders.values()]

    def choose(self, folder: str | None) -> Values:
        """Return the updates that select this run, or the newest run if this one is gone."""
        runs = {run["folder"]: run["name"] for run in self._page.api.summaries()}
        folder = folder if folder in runs else next(iter(runs), None)
        budget = self._page.api.overview(folder)["status"]["budget"] if folder else {}
        return {
            self._page.run: folder,
            self._choice: gr.update(choices=[(name, path) for path, name in runs.items()] or _NONE, value=folder or ""),
            self._message: "",
            self._confirming: visible_if(False),
            **{
                each: min(round(size / 1e9, 1), self._most_gb[pool])
                if isinstance(size := budget.get(pool), int)
                else self._most_gb[pool]
                for pool, each in self._sliders.items()
            },
        }

    def wire(self, tabs: Any, sources: dict[str, SourcePicker]) -> None:
        page, buttons = self._page, self._buttons
        on = partial(page.on, problem=self._message)
        on([page.blocks.load, self._tab.select], lambda values: self.choose(values[page.run]), [], self.chosen_parts)
        on(self._choice.input, lambda values: self.choose(values[self._choice]), [self._choice], self.chosen_parts)
        self._compare.wire([page.blocks.load, self._tab.select])
        on(buttons["keep"].click, self._keep_step, [], [])
        on(buttons["pause"].click, partial(self._act, page.api.pause, "Saving and pausing..."), [], [])
        on(buttons["stop"].click, partial(self._act, page.api.stop, "Saving and stopping..."), [], [])
        for name, source in sources.items():
            on(buttons[name].click, partial(_go_to, tabs, name, source), [], [tabs, *source.parts])
        for pool, slider in self._sliders.items():
            on(slider.release, partial(self._limit, pool), [slider], [], trigger_mode="always_last")
        asking = [self._confirming, self._question, self._delete, self._finish]
        on(buttons["delete"].click, self._ask_to_delete, [], asking)
        on(buttons["finish"].click, lambda _: self._ask(_FINISH_QUESTION, self._finish), [], asking)
        on([self._cancel.click, self._finish.click], lambda _: {self._confirming: visible_if(False)}, [], asking)
        finish, resume = (
            partial(self._act, page.api.finish, "Saving and finishing..."),
            partial(self._act, page.api.resume, ""),
        )
        self._losing_steps.guard(self._finish.click, finish, [], [], self._message)
        self._changed_base.guard(buttons["resume"].click, resume, [], [], self._message)
        on(self._delete.click, self._delete_run, [], self.chosen_parts)
        self._storage.wire([page.blocks.load, self._tab.select], self.choose, self.chosen_parts)
        page.live(
            self._draw,
            [self._charts, self._samples, self._notes, self._log, self._list, *buttons.values()],
            self._status,
        )

    def _draw(self, values: Values) -> Values:
        api, folder = self._page.api, values[self._page.run]
        updates: Values = {self._list: drawing.table(*api.run_list())}
        if not folder:
            blank = dict.fromkeys([self._charts, self._samples, self._notes, self._log], "")
            disabled = {button: gr.update(interactive=False) for button in self._buttons.values()}
            return {**updates, **blank, **disabled, self._status: message("No run yet. Start one on the Train tab.")}
        overview = api.overview(folder)
        run = overview["status"]
        enabled = {
            "pause": run["is_live"] and not run["is_paused"],
            "stop": run["is_live"],
            "resume": run["is_paused"] or (not run["is_live"] and run["state"] != "finished"),
            "finish": run["step"] and run["state"] != "finished",
            "keep": run["step"] and run["state"] != "finished",
            "more": run["adapter"],
            "chat": run["adapter"],
            "export": run["adapter"],
            "delete": not run["is_live"],
        }
        updates |= {self._buttons[name]: gr.update(interactive=bool(each)) for name, each in enabled.items()}
        updates[self._buttons["stop"]]["value"] = "Cancel the download" if overview["is_downloading"] else "Stop"
        return updates | {
            self._status: drawing.status(run),
            self._charts: drawing.charts(overview),
            self._samples: drawing.samples(run["samples"]),
            self._notes: drawing.notes(run["notes"]),
            self._log: drawing.log(api.log(folder)),
        }

    def _act(
        self, action: Callable[..., object], doing: str, values: Values, consent: dict[str, bool] | None = None
    ) -> Iterator[Values]:
        yield {self._message: message(doing)}
        action(values[self._page.run], **consent or {})
        yield {self._message: ""}

    def _keep_step(self, values: Values) -> Iterator[Values]:
        kept = self._page.api.keep(values[self._page.run])
        yield {self._message: message(f"This step's adapter is kept for good, in {kept}", "good")}

    def _limit(self, pool: str, values: Values) -> Values:
        size_gb = values[self._sliders[pool]]
        if folder := values[self._page.run]:
            self._page.api.limit(folder, **{pool: "auto" if size_gb >= self._most_gb[pool] - 0.05 else f"{size_gb}GB"})
        return {self._message: ""}

    def _ask_to_delete(self, values: Values) -> Values:
        folder = values[self._page.run]
        size = in_words(self._page.api.size_of_run(folder))
        text = (
            f"Delete {folder}, with its adapter and checkpoints? That frees {size} and cannot be undone. "
            "Exports stay, and so do any files of your own in it."
        )
        return self._ask(text, self._delete)

    def _ask(self, question: str, answer: Any) -> Values:
        shown = {each: visible_if(each is answer) for each in (self._delete, self._finish)}
        return {self._confirming: visible_if(True), self._question: message(question, "warning"), **shown}

    def _delete_run(self, values: Values) -> Values:
        freed = self._page.api.delete(values[self._page.run])
        return {**self.choose(None), self._message: message(f"The run is deleted, which freed {in_words(freed)}.")}


def _go_to(tabs: Any, name: str, source: SourcePicker, values: Values) -> Values:
    return {tabs: gr.update(selected=name), **source.offer(values, keep=False)}
