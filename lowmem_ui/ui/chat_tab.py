"""Chatting with what was trained, with the base model's answer beside it."""

import time
from collections.abc import Iterator
from typing import Any

import gradio as gr

from lowmem_ui.ui.drawing import results
from lowmem_ui.ui.export.tab import ExportTab
from lowmem_ui.ui.source_picker import SourcePicker, adapter_choices
from lowmem_ui.ui.wiring import Page, Values

_DRAW_SECONDS = 0.1
_NOTHING = ("Nothing", "")


class ChatTab:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Tab("Chat", id="chat") as self._tab:
            self.source = SourcePicker(page, "Chat with")
            with gr.Row():
                self._beside = gr.Dropdown([_NOTHING], value="", label="Beside it", filterable=False)
                self._strength = gr.Slider(0, 2, 1, step=0.05, label="The adapter's strength")
            self._transcript = gr.HTML(results.transcript([]), elem_id="lowmem-transcript")
            self._message = gr.HTML(elem_id="lowmem-chat-message")
            self._prompt = gr.Textbox(label="Your message", placeholder="Enter sends it", max_lines=6)
            with gr.Row():
                self._send = gr.Button("Send", variant="primary", scale=2, min_width=100)
                self._stop = gr.Button("Stop answering", min_width=140)
                self._clear = gr.Button("New chat", min_width=100)
                self._export = gr.Button("Export at this strength", min_width=250)
            with gr.Accordion("Chat settings", open=False):
                self._with_base = gr.Checkbox(True, label="Show the base model's answers too")
                self._temperature = gr.Slider(
                    0, 1.5, 0, step=0.05, label="Temperature", info="0 is the likeliest answer."
                )
                self._max_tokens = gr.Slider(16, 2048, 256, step=16, label="Longest answer, in tokens")
            self._turns = gr.State([])  # A list that the handlers of one browser tab share, and change in place.

    def wire(self, tabs: Any, export: ExportTab) -> None:
        page = self._page
        self.source.wire(self._tab, self._message)
        inputs = [*self.source.inputs, self._prompt, self._turns, self._with_base, self._temperature, self._max_tokens]
        inputs += [self._beside, self._strength]

        def hand_over(values: Values) -> Values:
            strength = "" if values[self._strength] == 1 else f"{values[self._strength]:g}"
            chosen = export.source.take_from(self.source, values)
            return {tabs: gr.update(selected="export"), export.strength: strength, **chosen}

        handed = [tabs, export.strength, *export.source.inputs, *export.source.parts]
        page.on(self._export.click, hand_over, [*self.source.inputs, self._strength], handed, self._message)
        page.on(
            [page.blocks.load, self._tab.select, self.source.choice.change],
            self._offer,
            [self._beside],
            [self._beside],
            self._message,
        )
        page.on(
            [self._send.click, self._prompt.submit],
            self._answer,
            inputs,
            [self._transcript, self._prompt, self._send],
            self._message,
        )
        page.on(self._stop.click, self._interrupt, [self._turns], [], self._message)
        page.on(self._clear.click, self._forget, [self._turns], [self._transcript], self._message)

    def _offer(self, values: Values) -> Values:
        choices = [_NOTHING, *adapter_choices(self._page.api.summaries())]
        value = next((path for _, path in choices if path == values[self._beside]), "")
        return {self._beside: gr.update(choices=choices, value=value)}

    def _answer(self, values: Values) -> Iterator[Values]:
        source, options = self.source.chosen(values)
        turns, prompt = values[self._turns], values[self._prompt]
        messages = []
        for earlier in (turn for turn in turns if turn["tuned"]):
            messages.append({"role": "user", "content": earlier["prompt"]})
            messages.append(
                {"role": "assistant", "content": earlier["tuned"]}
                | {side: earlier[side] for side in ("base", "beside")}
            )
        messages.append({"role": "user", "content": prompt})
        options |= {"with_base": values[self._with_base], "temperature": values[self._temperature]}
        options |= {"beside": values[self._beside] or None, "strength": values[self._strength]}
        replies = self._page.api.chat(source, messages, max_tokens=int(values[self._max_tokens]), **options)
        turn = {"prompt": prompt, "tuned": "", "base": "", "beside": "", "activity": "Starting"}
        turn["strength"], drawn_at = values[self._strength], 0.0
        turns.append(turn)
        busy = gr.update(interactive=False)
        yield {self._prompt: "", self._message: "", self._send: busy, self._transcript: results.transcript(turns)}
        try:
            for reply in replies:
                if turn.get("is_interrupted"):
                    break
                turn |= reply
                if reply["activity"] or time.monotonic() - drawn_at >= _DRAW_SECONDS:
                    drawn_at = time.monotonic()
                    yield {self._transcript: results.transcript(turns)}
        except Exception as error:
            turns[:] = [each for each in turns if each is not turn]
            yield {self._prompt: prompt, self._message: self._page.explained(error)}
        finally:
            replies.close()
            turn["activity"] = ""
        yield {self._transcript: results.transcript(turns), self._send: gr.update(interactive=True)}

    def _interrupt(self, values: Values) -> Values:
        for turn in values[self._turns]:
            turn["is_interrupted"] = True
        return {}

    def _forget(self, values: Values) -> Values:
        self._interrupt(values)
        values[self._turns].clear()
        return {self._transcript: results.transcript([]), self._message: ""}
