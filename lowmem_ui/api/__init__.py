"""The public Python API. The command line and the page are thin views of it.

Calls take and return plain data. Input that cannot be used raises `InputError`; work that fails raises `JobError`.
"""

from lowmem_ui.api.machine import doctor, gauge
from lowmem_ui.api.preparing import examples, plan, presets, sample_data, train
from lowmem_ui.api.results import chat, export
from lowmem_ui.api.running import follow, limit, resume, runs, status, stop, wait
from lowmem_ui.errors import InputError, JobError

__all__ = [
    "InputError",
    "JobError",
    "chat",
    "doctor",
    "examples",
    "export",
    "follow",
    "gauge",
    "limit",
    "plan",
    "presets",
    "resume",
    "runs",
    "sample_data",
    "status",
    "stop",
    "train",
    "wait",
]
