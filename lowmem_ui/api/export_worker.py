"""The worker of a background export. If it is killed and restarted, it goes on from what has been written."""

import os

from lowmem_ui.api.exporting import PreparedExport
from lowmem_ui.errors import JobError
from lowmem_ui.exports.background import TOKEN_VARIABLE, StoredExport, written_since
from lowmem_ui.exports.pipeline import Phase
from lowmem_ui.protocol import Progressed, Result
from lowmem_ui.runs import worker_process
from lowmem_ui.runs.history import history_of

_MOST_TRIES = 3  # For an export whose writing or uploading process dies.


def _work(context: worker_process.WorkerContext) -> int:
    run, report = context.run, context.report
    stored, token = StoredExport.of(run), os.environ.pop(TOKEN_VARIABLE, None)

    def on_progress(phase: Phase) -> None:
        report(Progressed(**phase))
        context.check_requests()

    def export(tries_left: int = _MOST_TRIES - 1) -> None:
        with history_of(run) as history:
            written = history.result
        if context.options.get("restarted"):  # The last worker may have been killed before it could report its result.
            written = written or written_since(stored.staging.target, run.header.created)
        try:
            prepared = PreparedExport(stored.source, stored.out, stored.options)
            prepared.staging = stored.staging  # Keep the target folder that was chosen when the export was started.
            report(Result(written := written or prepared.write(token, on_progress)))
            report(Result(prepared.deliver(written, token, on_progress)))
        except JobError as error:
            if error.code != "died" or not tries_left:
                raise
            export(tries_left - 1)
        except worker_process.Stopped:
            stored.staging.discard()
            raise
        except OSError as error:
            raise JobError(str(error)) from None

    return worker_process.run_to_end(export, report)


if __name__ == "__main__":
    worker_process.serve(_work)
