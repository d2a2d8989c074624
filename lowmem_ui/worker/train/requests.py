"""Handles requests to stop, pause or keep a step of a live run. A run that must leave saves first, and then raises."""

import time

from lowmem_ui import system
from lowmem_ui.runs.events import ActivityChanged
from lowmem_ui.runs.worker_process import Interrupted, Paused, Stopped, WorkerContext
from lowmem_ui.worker.train.saver import Saver

_HOLD_RETRY_SECONDS = 2


class Requests:
    def __init__(self, context: WorkerContext, saver: Saver, *, leads: bool) -> None:
        self._context, self._saver, self._leads = context, saver, leads

    def check(self) -> None:
        """Act on any pending request.

        This is safe at any point outside the optimizer update, since a step changes nothing before that.
        """
        run, saver = self._context.run, self._saver
        if self._context.must_end():
            saver.save_now()
            raise Interrupted
        if not self._leads:
            return
        if run.keep_request.exists():
            if saver.live_state and saver.step:
                saver.save_milestone(is_marked=True)
            system.remove_file(run.keep_request)
        if run.stop_request.exists():
            if saver.save_now() or run.force_request.exists():
                raise Stopped
            system.remove_file(run.stop_request)
        if run.pause_request.exists():
            if saver.save_now():
                raise Paused
            system.remove_file(run.pause_request)

    def save_before_leaving(self, *, as_result: bool = False) -> None:
        """Save a checkpoint or the final adapter, retrying until it succeeds and answering requests meanwhile."""
        save = self._saver.save_result if as_result else self._saver.save_now
        if not save():
            text = "The run cannot write what it has learned. It holds on to it, and tries until it can."
            self._context.report(ActivityChanged("waiting", text))
            while not save():
                time.sleep(_HOLD_RETRY_SECONDS)
                self.check()
