"""The list of all runs, in which to search, and to select several for deletion."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.ui.consent import Consent, make_sure
from lowmem_ui.ui.drawing import run_list
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.wiring import Page, Values, visible_if
from lowmem_ui.words import counted, in_words

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import Glance
    from lowmem_ui.runs.listing import RunSummary

_ROWS_AT_A_TIME = 15


class ListPanel:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Accordion("All runs", open=True):
            self._search = gr.Textbox(
                label="Search the runs", placeholder="Words of a name, a note, a model, data or a state", max_lines=1
            )
            self._table = gr.HTML(elem_id="lowmem-runs")
            with gr.Row():
                self._more = gr.Button("Show more", size="sm", visible=False)
                self._delete = gr.Button("Delete the selected", size="sm", visible=False)
            self._deleting = Consent(page, sure="Delete them for good")
            self._message = gr.HTML(elem_id="lowmem-list-message")
        self._num_rows, self._selected = gr.State(_ROWS_AT_A_TIME), gr.State(set())

    def wire(self, show_run: Callable[[str], Values], run_parts: list[Any]) -> None:
        page, show, select = self._page, self._page.action("show-run"), self._page.action("select-run")
        listed = [self._search, self._num_rows, self._selected]

        def toggle(values: Values) -> Values:
            """Select or deselect one run, or with no subject all that are shown."""
            shown = self._found(page.api.summaries(), values)[: values[self._num_rows]]
            folders = {values[select]} if values[select] else {run["folder"] for run in shown if not run["is_live"]}
            selected = values[self._selected]
            (selected.difference_update if folders <= selected else selected.update)(folders)
            return {}

        def delete(values: Values, consent: dict[str, Any]) -> Iterator[Values]:
            outcome = deleting(page, self._chosen(page.api.summaries(), values), consent)
            yield {**show_run(values[page.run]), self._selected: set(), self._message: outcome}

        def show_more(values: Values) -> Values:
            return {self._num_rows: values[self._num_rows] * 2}

        page.on(show.change, lambda values: show_run(values[show]), [show], run_parts, self._message, then_poll=True)
        page.on(select.change, toggle, [select, *listed], [], self._message, trigger_mode="multiple", then_poll=True)
        page.on(self._more.click, show_more, listed, [self._num_rows], self._message, then_poll=True)
        self._deleting.guard(self._delete.click, delete, listed, [*run_parts, self._selected], self._message)
        page.poll_on(self._search.change)
        page.live(self._draw, [self._more, self._delete], self._table, listed)

    def _found(self, runs: list[RunSummary], values: Values) -> list[RunSummary]:
        words = values[self._search].casefold().split()
        return [run for run in runs if all(word in _searched_text(run) for word in words)] if words else runs

    def _chosen(self, runs: list[RunSummary], values: Values) -> list[str]:
        """Return the selected runs that are in view. One that a search hides is not deleted unseen."""
        shown = self._found(runs, values)[: values[self._num_rows]]
        return [run["folder"] for run in shown if run["folder"] in values[self._selected] and not run["is_live"]]

    def _draw(self, values: Values, glance: Glance) -> Values:
        found, chosen = self._found(glance["runs"], values), self._chosen(glance["runs"], values)
        shown = found[: values[self._num_rows]]
        return {
            self._table: run_list.table(shown, chosen, len(found), len(glance["runs"]), glance["problems"]),
            self._more: visible_if(len(shown) < len(found)),
            self._delete: gr.update(value=f"Delete {counted(len(chosen), 'selected run')}", visible=bool(chosen)),
        }


def _searched_text(run: RunSummary) -> str:
    return " ".join([run["name"], run["note"], run["model"], run["data_name"], run["state"]]).casefold()


def deleting(page: Page, folders: list[str], consent: dict[str, Any]) -> str:
    """Ask, and then delete these runs. Return a message. One that cannot be deleted does not hold up the others."""
    names, size = ", ".join(PurePath(folder).name for folder in folders), sum(map(page.api.size_of_run, folders))
    make_sure(
        consent,
        f"Delete {names}, with the adapters and checkpoints? That frees {in_words(size)} and cannot be undone. "
        "Exports and backups stay, and so do any files of your own.",
    )
    freed, problems = [], ""
    for folder in folders:
        try:
            freed.append(page.api.delete_run(folder))
        except (InputError, JobError, OSError) as error:
            problems += page.explained(error)
    return (
        message(f"Deleted {counted(len(freed), 'run')}, which freed {in_words(sum(freed))}." * bool(freed)) + problems
    )
