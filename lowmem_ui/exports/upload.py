"""The job that uploads an export to the Hugging Face Hub. The token arrives on its input, and is never stored."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hf

from lowmem_ui import jobs, proxies
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports import cancelling
from lowmem_ui.exports.contents import RECORD, shareable
from lowmem_ui.exports.request import UPLOAD, UploadRequest
from lowmem_ui.models import outages
from lowmem_ui.models.base import SYSTEM_PROMPT
from lowmem_ui.models.hub import COMPANION_PATTERNS
from lowmem_ui.protocol import Notice, Progressed, Result
from lowmem_ui.runs.checkpoints import PROGRESS
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.worker_process import Stopped

_HEARTBEAT_SECONDS = 1
_COMPANIONS = (*COMPANION_PATTERNS, SYSTEM_PROMPT, PROGRESS, "Modelfile")


def _job(request: UploadRequest, send: jobs.Send[str]) -> None:
    token = (request.token or "").strip() or hf.get_token()
    if not token:
        raise InputError("Uploading needs a Hugging Face token that may write. Set HF_TOKEN, or run `hf auth login`.")
    files = shareable(request.folder) if request.folder else {}
    proxies.prepare()
    send = _with_heartbeat(send) if request.run else send
    waiting = outages.transferring_in_job(send)
    with _explained(request.repo, token), waiting if files else contextlib.nullcontext():
        send(Result(outages.retry_through_outage(lambda: _upload(hf.HfApi(token=token), request, files, send))))


def _with_heartbeat(send: jobs.Send[str]) -> jobs.Send[str]:
    """Return a `send` that repeats the latest progress. The caller can only cancel when it hears from this job."""
    latest: deque[Progressed] = deque(maxlen=1)
    lock = threading.Lock()

    def send_and_keep(message: Result[str] | Progressed | Notice) -> None:
        with lock:
            latest.extend([message] if isinstance(message, Progressed) else [])
            send(message)

    def repeat() -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with lock:
                for progress in latest:
                    send(progress)

    send_and_keep(Progressed("Reaching the Hub"))
    threading.Thread(target=repeat, daemon=True).start()
    return send_and_keep


def _upload(hub: hf.HfApi, request: UploadRequest, files: dict[str, Path | bytes], send: jobs.Send[str]) -> str:
    """Upload the files and return the repository's address. It is safe to repeat: the Hub skips files that it has."""
    repo = hub.create_repo(request.repo.strip(), private=not request.public, exist_ok=True)
    info = hub.model_info(repo.repo_id)
    there = [file.rfilename for file in info.siblings or []]
    # Old weights must go, or transformers would load an old adapter or single shard in place of the new files.
    stale = [name for name in there if name.endswith((".safetensors", ".gguf", ".bin", "config.json", ".index.json"))]
    if stale and RECORD not in there:
        raise InputError(f"{repo.repo_id} holds another model already. Choose another name.")
    if RECORD in there:  # Remove old companion files too, or an old chat template would override the new one.
        stale += [name for name in there if name not in stale and any(fnmatch(name, each) for each in _COMPANIONS)]
    if not request.public and info.private is False:
        raise InputError(f"{repo.repo_id} exists and is public. Allow that with --public, or choose another name.")
    if request.public and info.private:
        raise InputError(f"{repo.repo_id} exists and is private. Make it public on the Hub, or leave --public out.")
    if files:
        sizes = [len(source) if isinstance(source, bytes) else source.stat().st_size for source in files.values()]
        additions = [hf.CommitOperationAdd(name, source) for name, source in files.items()]
        for number, addition in enumerate(additions):
            send(Progressed("Uploading", sum(sizes[:number]), sum(sizes)))
            hub.preupload_lfs_files(repo.repo_id, [addition])
        if request.run:
            cancelling.begin_publishing(RunFolder(request.run))
        send(Progressed("Publishing it on the Hub"))
        # One commit, so that the repository too has the model whole or not at all.
        deletions = [hf.CommitOperationDelete(name) for name in stale if name not in files]
        hub.create_commit(repo.repo_id, [*additions, *deletions], commit_message="Upload a model made with lowmem_ui")
    return str(repo)


@contextlib.contextmanager
def _explained(repo: str, token: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Stopped:
        raise JobError("The upload was cancelled.") from None
    except hf.errors.HFValidationError:
        raise InputError(f"{repo!r} is not a Hub name. Give one such as your-name/my-model.") from None
    except Exception as error:  # No traceback leaves here, since one could hold the token.
        outage = outages.outage_of(error)
        if not outage and getattr(outages.response_of(error), "status_code", None) in (401, 403):
            raise InputError(
                f"The Hub does not let this token write to {repo}. Check the name, and that the token may write."
            ) from None
        cause = str(error).replace(token, "(token)").strip().partition("\n")[0] if token.isprintable() else "bad token"
        cause = outage.cause if outage else cause
        raise JobError(f"The upload failed ({cause}). Try again; files that arrived are not sent twice.") from None


if __name__ == "__main__":
    jobs.serve(UPLOAD.handler(_job))
