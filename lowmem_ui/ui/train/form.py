"""What the user has chosen on the Train tab, and how each of their actions changes that. It knows nothing of Gradio.

A form holds only the user's own choices. Values that come from the goal, from an earlier run or from us are never
copied into it, so they cannot outlive their reason.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lowmem_ui.data_source import COLUMNS, READING, Source

if TYPE_CHECKING:
    from lowmem_ui.api.describing import Used
    from lowmem_ui.api.page_protocol import PageApi
    from lowmem_ui.runs.listing import RunSummary

FIRST_MODEL, FIRST_GOAL = "HuggingFaceTB/SmolLM2-135M-Instruct", "talk-like-someone"
AS_BEFORE = "as the earlier run"  # The goal that stands for no preset, when an adapter is trained further.
OF_THE_FILES = (*COLUMNS, "speaker", *READING)
OPTIONS = ("run", "backup", "eval_data", "start_from")  # The user's values that are not settings.


@dataclass(frozen=True)
class Form:
    model: str = FIRST_MODEL
    # With no sources, the data is the earlier run's if there is one, and otherwise the sample.
    sources: tuple[str, ...] = ()
    goal: str = FIRST_GOAL
    own: Mapping[str, str] = field(default_factory=dict)  # The user's settings and options, as they typed them.

    def __post_init__(self) -> None:
        if self.goal == AS_BEFORE and "start_from" not in self.own:
            object.__setattr__(self, "goal", FIRST_GOAL)

    def arguments(self, api: PageApi) -> dict[str, Any]:
        """Return the arguments of `api.train`. The command that is shown, the plan and Start all come from these."""
        data = list(self.sources) or ([] if "start_from" in self.own else [api.sample_data()])
        arguments = {"model": self.model.strip(), "data": data, "preset": self.preset, **self.own}
        if "run" in self.own:
            arguments["run"] = api.run_path(self.own["run"])
        if "eval_data" in self.own:
            arguments["eval_data"] = [line.strip() for line in self.own["eval_data"].splitlines() if line.strip()]
        return {name: value for name, value in arguments.items() if value or name == "model"}

    @property
    def preset(self) -> str | None:
        return None if self.goal == AS_BEFORE else self.goal

    def adding(self, sources: Iterable[str]) -> Form:
        return replace(self, sources=tuple(dict.fromkeys([*self.sources, *sources])))

    def removing(self, source: str) -> Form:
        """Remove a source. The columns, speaker and the like go with the last one."""
        rest = replace(self, sources=tuple(each for each in self.sources if each != source))
        return rest if rest.sources else rest.without(OF_THE_FILES)

    def setting_for(self, source: str, settings: Mapping[str, str]) -> Form:
        """Give one source settings of its own, in place of any that it had."""
        changed = str(Source(Source.parse(source).name, settings))
        return replace(self, sources=tuple(dict.fromkeys(changed if each == source else each for each in self.sources)))

    def keeping_earlier_data(self, used: Used) -> Form:
        """Make the earlier run's data the user's own, with the way it was read, so that more can be added to it."""
        values = {name: used["settings"][name]["value"] for name in OF_THE_FILES}
        read_so = {name: str(value) for name, value in values.items() if value is not None}
        return replace(self.adding(used["earlier_data"]), own=read_so | dict(self.own))

    def without(self, names: Collection[str]) -> Form:
        return replace(self, own={name: value for name, value in self.own.items() if name not in names})

    def with_goal(self, goal: str, its_settings: Collection[str]) -> Form:
        """Choose a goal. The user's values give way to those that it sets, since it is their newer choice."""
        overriding = ["max_steps"] if "epochs" in its_settings else []
        return replace(self, goal=goal).without([*its_settings, *overriding])

    def going_on_from(self, run: RunSummary, kept: Collection[str]) -> Form:
        """Return the form that trains a run further as it was trained. Of the user's values, only `kept` stay."""
        start = run["best_adapter"] if run["advice"] and run["best_adapter"] else run["folder"]
        own = {name: value for name, value in self.own.items() if name in kept}
        return Form(run["model"], (), AS_BEFORE, {**own, "start_from": start})

    def save(self, api: PageApi) -> None:
        api.remember("form", [self.model, list(self.sources), {"preset": self.goal, **self.own}])

    @classmethod
    def saved(cls, api: PageApi) -> Form:
        """Return the form as it was last saved, by this release or an earlier one."""
        if not (stored := api.remembered("form")):
            return cls()
        model, sources, settings = stored
        goal = settings.get("preset") if settings.get("preset") in (*api.goals(), AS_BEFORE) else FIRST_GOAL
        if api.absolute_names(sources) == [api.sample_data()]:  # Format 1 listed the sample as if it had been chosen.
            sources = []
        known = {name: value for name, value in settings.items() if name in (*OPTIONS, *api.fields())}
        own = {name: "\n".join(value) if isinstance(value, list) else value for name, value in known.items()}
        return cls(model, tuple(sources), goal, own)
