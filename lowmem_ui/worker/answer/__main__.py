"""The entry point of the worker that answers a file. The supervisor starts it."""

import gc

from lowmem_ui.runs import worker_process


def _work(context: worker_process.WorkerContext) -> int:
    # torch takes seconds to import, and the run's lock should not wait for it.
    from lowmem_ui.worker.answer.worker import live

    gc.freeze()
    return live(context)


if __name__ == "__main__":
    worker_process.serve(_work)
