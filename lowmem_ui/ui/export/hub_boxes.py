"""The inputs that say where on the Hub an export goes."""

from typing import Any

import gradio as gr

from lowmem_ui.ui.wiring import Values


class HubBoxes:
    def __init__(self) -> None:
        self._repo = gr.Textbox(label="Repository", placeholder="your-name/my-model", max_lines=1)
        self._token = gr.Textbox(
            label="Token that may write", type="password", info="Not needed after hf auth login. It is not kept."
        )
        self._public = gr.Checkbox(False, label="Let anyone see it")
        self.inputs = [self._repo, self._token, self._public]

    def for_another(self) -> Values:
        """Return the updates that keep the next export from going where the last one went."""
        return {self._repo: "", self._public: False}

    def read(self, values: Values) -> tuple[str, dict[str, Any]]:
        """Return the repository, and the options of the upload."""
        return values[self._repo].strip(), {
            "public": values[self._public],
            "token": values[self._token].strip() or None,
        }
