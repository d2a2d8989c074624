"""The inputs that several tabs use: a box for a setting, and a box for a path."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.drawing.labels import label_of, value_in_words
from lowmem_ui.ui.wiring import Page, Values

if TYPE_CHECKING:
    from lowmem_ui.api.browsing import Wanted
    from lowmem_ui.api.describing import SettingField


def setting_box(name: str, field: SettingField) -> Any:
    """Create the input for a setting. It starts empty, so that it only ever holds a value that its user has set."""
    shared = {"label": label_of(name), "info": field["help"], "min_width": 230}
    hint = value_in_words(field["default"])
    if field["choices"]:
        return gr.Dropdown([(hint, ""), *field["choices"]], value="", filterable=False, **shared)
    return gr.Textbox(
        "", placeholder=hint, lines=1 + (name == "sample_prompts"), max_lines=4 if "prompt" in name else 1, **shared
    )


def hinted(field: SettingField, hint: str) -> Any:
    """Return the update that shows, in a setting's empty box, the value that it stands for."""
    return gr.update(choices=[(hint, ""), *field["choices"]]) if field["choices"] else gr.update(placeholder=hint)


def path_box(page: Page, wanted: Wanted, label: str, **options: Any) -> Any:
    """Create a text box for a path. If the page is on the user's own machine, a Browse button stands beside it."""
    with gr.Row(elem_classes="lowmem-path"):
        box = gr.Textbox(label=label, max_lines=1, min_width=160, **options)
        if page.is_local:
            gr.Button(
                "Browse", size="sm", scale=0, min_width=84, elem_classes=["lowmem-browse", f"lowmem-wants-{wanted}"]
            )
    return box


def filled(values: Values, boxes: dict[str, Any]) -> dict[str, Any]:
    """Return what the user has entered, by name. A box that is blank, or as it was made, is left out."""
    return {
        name: values[box] for name, box in boxes.items() if str(values[box] or "").strip() and values[box] != box.value
    }
