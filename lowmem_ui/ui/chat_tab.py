"""Chatting with what was trained, with the base model's answer beside it."""

import time
from collections.abc import Iterator

import gradio as gr

from lowmem_ui.ui.drawing import results
from lowmem_ui.ui.source_picker import SourcePicker
from lowmem_ui.ui.wiring import Page, Values

_DRAW_SECONDS = 0.1


class ChatTab:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Tab("Chat", id="chat") as self._tab:
            self.source = SourcePicker(page, "Chat with")
            self._transcript = gr.HTML(results.transcript([]), elem_id="lowmem-transcript")
            self._message = gr.HTML(elem_id="lowmem-chat-message")
            self._prompt = gr.Textbox(label="Your message", placeholder="Enter sends it", max_lines=6)
            with gr.Row():
                self._send = gr.Button("Send", variant="primary", scale=2, min_width=100)
                self._stop = gr.Button("Stop answering", min_width=140)
                self._clear = gr.Button("New chat", min_width=100)
            with gr.Accordion("Chat settings", open=False):
                self._with_base = gr.Checkbox(True, label="Show the base model's answers too")
                self._temperature = gr.Slider(
                    0, 1.5, 0, step=0.05, label="Temperature", info="0 is the likeliest answer."
                )
                self._max_tokens = gr.Slider(16, 2048, 256, step=16, label="Longest answer, in tokens")
            self._turns = gr.State([])  # A list that the handlers of one browser tab share, and change in place.

    def wire(self) -> None:
        page = self._page
        self.source.wire(self._tab, self._message)
        inputs = [*self.source.inputs, self._prompt, self._turns, self._with_base, self._temperature, self._max_tokens]
        page.on(
            [self._send.click, self._prompt.submit],
            self._answer,
            inputs,
            [self._transcript, self._prompt, self._send],
            self._message,
        )
        page.on(self._stop.click, self._interrupt, [self._turns], [], self._message)
        page.on(self._clear.click, self._forget, [self._turns], [self._transcript], self._message)

    def _answer(self, values: Values) -> Iterator[Values]:
        source, options = self.source.chosen(values)
        turns, prompt = values[self._turns], values[self._prompt]
        messages = []
        for earlier in (turn for turn in turns if turn["tuned"]):
            messages.append({"role": "user", "content": earlier["prompt"]})
            messages.append({"role": "assistant", "content": earlier["tuned"], "base": earlier["base"]})
        messages.append({"role": "user", "content": prompt})
        options |= {"with_base": values[self._with_base], "temperature": values[self._temperature]}
        replies = self._page.api.chat(source, messages, max_tokens=int(values[self._max_tokens]), **options)
        turn, drawn_at = {"prompt": prompt, "tuned": "", "base": "", "activity": "Starting"}, 0.0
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
