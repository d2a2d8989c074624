"""Times the page's poll in a browser, with 5, 65 and 200 runs of 1,000 steps: python -m scripts.benchmark_page"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from playwright.sync_api import Request

from lowmem_ui.runs.event_log import event_line
from lowmem_ui.runs.events import StepTaken
from scripts.browser import opened_page, serving
from scripts.environment import ROOT

_SECONDS = 30


def fill(runs: Path, count: int) -> None:
    alike: dict[str, Any] = {"tokens": 9, "seconds": 1, "peak_ram_bytes": 1}
    alike["metrics"] = {"reward_accuracy": 0.5, "reward_margin": 0.1}  # The stored run is one of DPO.
    steps = (StepTaken(step=step, loss=1 / step, **alike) for step in range(1, 1001))
    events = "".join(map(event_line, steps))
    for number in range(count):
        run = shutil.copytree(ROOT / "tests/stored/format-1/backup", runs / f"run-{number}")
        (run / "events.jsonl").write_text(events, encoding="utf-8")


def measure(count: int) -> tuple[float, float]:
    """Return the seconds until the list first shows, and the median seconds of a pulse and its poll together."""
    with tempfile.TemporaryDirectory() as home:
        fill(Path(home, "runs"), count)
        with serving(LOWMEM_HOME=home, HF_HUB_OFFLINE="1") as url, opened_page() as page:
            page.set_default_timeout(120_000)
            started = time.perf_counter()
            page.goto(url)
            page.get_by_role("tab", name="Runs").click()
            page.get_by_text(f"of {count} runs").wait_for()
            first = time.perf_counter() - started
            page.wait_for_timeout(5000)
            requests: list[Request] = []
            page.on("requestfinished", lambda request: requests.append(request))
            page.wait_for_timeout(1000 * _SECONDS)
            medians = [
                statistics.median(each.timing["responseEnd"] for each in requests if ending in each.url)
                for ending in ("/pulse", "/predict")
            ]
    return first, sum(medians) / 1000


def main() -> None:
    results = {count: measure(count) for count in (5, 65, 200)}
    for count, (first, poll) in results.items():
        ratio = poll / results[5][1]
        print(f"{count:3} runs: {1000 * poll:.1f} ms a poll, {ratio:.2f} times that with 5. First list: {first:.1f} s.")


if __name__ == "__main__":
    main()
