"""The process of a training's worker. The supervisor starts it, and reads its events from its output."""

import gc

from lowmem_ui.runs import worker_process


def _work(context: worker_process.WorkerContext) -> int:
    _ = context.run.record  # While it can be read: the run's drive may go away.
    # torch takes seconds to import, and the run's lock should not wait for it.
    from lowmem_ui.worker.train.worker import live

    gc.freeze()  # Or each collection of garbage would walk through all of torch and transformers.
    return live(context)


if __name__ == "__main__":
    worker_process.serve(_work)
