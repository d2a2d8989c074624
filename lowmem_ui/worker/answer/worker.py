"""The worker that answers a file, from start to end: it opens the device, loads the model and picks an exit code."""

from lowmem_ui import system
from lowmem_ui.exports.prompting import Prompter
from lowmem_ui.models.tokenizer import load_tokenizer
from lowmem_ui.protocol import Notice
from lowmem_ui.runs.answers import ADAPTER, AnswerRequest, Journal
from lowmem_ui.runs.events import ActivityChanged
from lowmem_ui.runs.supervisor import OUT_OF_MEMORY_EXIT, RESTART_EXIT
from lowmem_ui.runs.worker_process import WorkerContext, run_to_end
from lowmem_ui.worker.answer.loop import Answering
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.generate.loading import PLAIN_PATH, LoadedModel, require_streamable
from lowmem_ui.worker.memory import ChangesDevice, NeedsFreshProcess
from lowmem_ui.worker.starting import download, open_or_pause, progress_reporter
from lowmem_ui.worker.weights.quantise import cache_files
from lowmem_ui.worker.weights.watch import WeightsChanged, WeightWatch


def live(context: WorkerContext) -> int:
    opened = open_or_pause(context)
    return work_on(*opened) if opened else RESTART_EXIT


def work_on(context: WorkerContext, device: Device) -> int:
    """Answer until the run ends or this process must be replaced, and return the exit code."""
    try:
        return run_to_end(lambda: _answer(context, device), context.report)
    except NeedsFreshProcess:
        return OUT_OF_MEMORY_EXIT
    except (ChangesDevice, WeightsChanged) as change:
        context.report(Notice(str(change)))
        return RESTART_EXIT


def _answer(context: WorkerContext, device: Device) -> None:
    request, journal = AnswerRequest.of(context.run), Journal(context.run)
    if len(journal) < request.num_prompts:
        _load(context, request, journal, device).run()
    journal.write_table(request.out)
    system.remove_folder(context.run.path / ADAPTER)


def _load(context: WorkerContext, request: AnswerRequest, journal: Journal, device: Device) -> Answering:
    base, trained, report = request.base, request.trained, context.report
    quant = trained.quant if trained else "none"
    if trained:
        require_streamable(trained)
    download(context, base, quant, device)
    report(ActivityChanged("starting", "Loading the model"))
    prompter = Prompter.of(trained) if trained else Prompter(load_tokenizer(base.folder), base.generation_settings())
    weights, adapters = WeightWatch(), {"tuned": trained} if trained else {}
    weights.add(base.weight_files)
    on_quantising = progress_reporter(report, context.check_requests, "Quantising")
    loaded = LoadedModel(base, quant, adapters, device, request.settings.compute, on_quantising)
    weights.add(cache_files(base, quant))
    if not loaded.generator.can_batch:
        report(Notice(PLAIN_PATH))
    return Answering(context, request, journal, loaded, prompter, weights)
