"""The entry point of a training worker. The supervisor starts it, and reads its events from its output."""

import gc

from lowmem_ui.runs import worker_process


def _work(context: worker_process.WorkerContext) -> int:
    _ = context.run.record  # Read and cache the record now, since the run's drive may go away later.
    # torch takes seconds to import, and the run's lock should not wait for it.
    from lowmem_ui.worker.train.worker import live

    gc.freeze()  # Otherwise each garbage collection would walk through all of torch's and transformers' objects.
    return live(context)


if __name__ == "__main__":
    worker_process.serve(_work)
