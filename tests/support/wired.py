"""The real page without a browser: its handlers are called as Gradio's front end would call them, but at once."""

import copy
import inspect

import gradio as gr

from lowmem_ui.ui import page


class WiredPage:
    def __init__(self, api):
        with gr.Blocks(analytics_enabled=False) as self.blocks:
            page.build(api, self.blocks, is_local=True)
        self.components = [each for each in self.blocks.blocks.values() if hasattr(each, "value")]
        self.values, self._revision = {}, 0

    def load(self):
        self.values = {each: copy.deepcopy(each.value) for each in self.components}
        self.fire(self.blocks, "load")

    def find(self, name):
        """Return the first component with this label, element ID or title."""
        return next(each for each in self.components if name in (each.label, each.elem_id, each.value))

    def enter(self, name, value, *events):
        self.apply({(component := self.find(name)): value})
        for event in events:
            self.fire(component, event)

    def click(self, name):
        self.fire(self.find(name), "click")

    def fire(self, component, event):
        for listener in self.blocks.fns.values():
            if (component._id, event) in listener.targets:
                self.call(listener)

    def call(self, listener):
        if listener.fn:
            result = listener.fn({each: self.values[each] for each in listener.inputs})
            for updates in result if inspect.isgenerator(result) else [result]:
                self.apply(updates)
        else:  # It runs in the browser. Those with an output count the revisions of `Page.on_latest`.
            self._revision += 1
            self.apply(dict.fromkeys(listener.outputs, self._revision))
        for following in self.blocks.fns.values():
            if following.trigger_after == listener._id:
                self.call(following)

    def apply(self, updates):
        changed = []
        for component, update in updates.items():
            is_update = isinstance(update, dict) and update.get("__type__") == "update"
            if not is_update or "value" in update:
                value = update["value"] if is_update else update
                changed += [component] * (value != self.values[component])
                self.values[component] = value
        for component in changed:
            self.fire(component, "change")
