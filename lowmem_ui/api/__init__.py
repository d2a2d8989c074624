"""The public Python API. The command line and the page are thin views of it.

Calls take and return plain data. Input that cannot be used raises `InputError`; work that fails raises `JobError`.
"""

from lowmem_ui.api import page_support as page_support
from lowmem_ui.api.chatting import chat
from lowmem_ui.api.choosing import presets, save_preset
from lowmem_ui.api.exporting import (
    add_to_ollama,
    archive,
    cancel_export,
    export,
    export_plan,
    exports,
    push,
    start_export,
)
from lowmem_ui.api.machine import doctor, gauge
from lowmem_ui.api.preparing import plan, train, trial
from lowmem_ui.api.reading import columns, examples, preview, sample_data, speakers
from lowmem_ui.api.running import (
    compare,
    delete,
    finish,
    follow,
    keep,
    limit,
    pause,
    restore,
    resume,
    runs,
    status,
    stop,
    wait,
)
from lowmem_ui.errors import InputError, JobError

__all__ = [
    "InputError",
    "JobError",
    "add_to_ollama",
    "archive",
    "cancel_export",
    "chat",
    "columns",
    "compare",
    "delete",
    "doctor",
    "examples",
    "export",
    "export_plan",
    "exports",
    "finish",
    "follow",
    "gauge",
    "keep",
    "limit",
    "pause",
    "plan",
    "presets",
    "preview",
    "push",
    "restore",
    "resume",
    "runs",
    "sample_data",
    "save_preset",
    "speakers",
    "start_export",
    "status",
    "stop",
    "train",
    "trial",
    "wait",
]
