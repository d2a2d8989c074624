"""Everything that differs between operating systems: processes, locks, durable files and memory."""

import contextlib
import ctypes
import mmap
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import psutil

IS_WINDOWS = sys.platform == "win32"
LEAN_HEAP_BYTES = 2**23
# torch's threads otherwise spin while they wait for each other. With one core taken by another program, the spinning
# keeps the thread that is waited for from running, and work is tens of times slower. On Linux they still spin for a
# few microseconds first, since waking a thread takes longer than a small model's product with one token.
THREAD_SETTINGS = {} if "OMP_WAIT_POLICY" in os.environ else {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "800"}
_READ_AHEAD_BYTES = 2**17
_SCANNER_PAUSES_SECONDS = (0.05, 0.2, 1.0, 3.0)


# Processes


def python_command(module: str) -> list[str]:
    """Return the command that runs one of our modules.

    -P keeps a user's own `tokenizers.py` in the working folder from being imported.
    """
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    package_parent = str(Path(__file__).parent.parent)
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if Path(package_parent).name not in ("site-packages", "dist-packages"):
        search_path.insert(0, package_parent)
    tuning = {
        # glibc otherwise keeps freed tensors, and resident memory drifts far above what is in use.
        "MALLOC_MMAP_THRESHOLD_": str(LEAN_HEAP_BYTES // 8),
        "MALLOC_TRIM_THRESHOLD_": str(LEAN_HEAP_BYTES),
        # oneDNN caches compiled code for each shape that it has seen, and rows come in every length.
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
        "LRU_CACHE_CAPACITY": "64",
        # Huge pages win back most of the time that fresh mappings cost.
        "THP_MEM_ALLOC_ENABLE": "1",
        # Lets torch return part of a block of VRAM, so that moving one layer out frees that much.
        **({"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if can_pin_memory() else {}),
        # A process that crashes in a library's own code first logs where it was.
        "PYTHONFAULTHANDLER": "1",
        # Number the cards as NVML does.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **THREAD_SETTINGS,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    return {**tuning, **os.environ, "PYTHONUTF8": "1", "PYTHONPATH": os.pathsep.join(filter(None, search_path))}


def start_process(
    command: list[str], *, errors_to: IO[Any] | int, detach: bool = False, environment: dict[str, str] | None = None
) -> subprocess.Popen[str]:
    """Start a child with pipes to and from it. A detached one outlives our terminal and ignores its Ctrl-C."""
    options: dict[str, Any] = {}
    if sys.platform == "win32":
        own_group = subprocess.CREATE_NEW_PROCESS_GROUP if detach else 0
        options["creationflags"] = subprocess.CREATE_NO_WINDOW | own_group
    else:
        options["start_new_session"] = detach
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors_to,
        encoding="utf-8",
        env=child_environment() | (environment or {}),
        **options,
    )


def reap_later(process: subprocess.Popen[str]) -> None:
    """Wait for a detached child on a background thread, or it would linger as a zombie until this process exits."""
    threading.Thread(target=process.wait, daemon=True).start()


def count_cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def loopback_only_gloo() -> dict[str, str]:
    """Return the environment that keeps gloo on loopback. By default it listens on the machine's network address."""
    return {} if IS_WINDOWS else {"GLOO_SOCKET_IFNAME": "lo0" if platform.system() == "Darwin" else "lo"}


def own_process_tree() -> list[int]:
    """Return the ids of this process and all its descendants."""
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


def ask_to_end(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).terminate()


def kill_process(pid: int) -> None:
    """End a process and its children: on Windows a virtual environment's python.exe only launches the real one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    """Keep the machine from going to sleep by itself. The screen may still turn off."""
    if sys.platform == "win32":
        continuous, system_required = 0x80000000, 0x1
        ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(continuous | system_required))
        try:
            yield
        finally:
            ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(continuous))
        return
    inhibit = ["systemd-inhibit", "--no-ask-password", "--what=sleep", "--who=lowmem", "--why=Training a model"]
    command = ["caffeinate", "-i"] if platform.system() == "Darwin" else inhibit
    with contextlib.ExitStack() as stack:
        if shutil.which(command[0]):
            # `cat` ends when our end of its pipe closes, so sleep is allowed again even if we are killed.
            stack.enter_context(start_process([*command, "cat"], errors_to=subprocess.DEVNULL))
        yield


# Locks


def take_lock(path: Path) -> filelock.BaseFileLock | None:
    """Lock `path` until the lock is released or this process dies. Return None if another process holds it."""
    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    with _turnstile(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            return None
    return lock


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with _turnstile(path), filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # A read-only folder, which no run can be writing.
        return False


def _turnstile(path: Path) -> filelock.BaseFileLock:
    """Return a second lock that serialises all attempts to take or test the lock at `path`.

    Testing a lock takes it for a moment, so without this a process that only tests could be mistaken for the owner.
    """
    return filelock.FileLock(path.with_suffix(".turnstile"))


# Durable files


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**20), b"")


def prefetch(path: Path, offset: int, num_bytes: int) -> None:
    """Have Linux prefetch part of a file into the page cache.

    It asks in pieces, since one request covers no more than the kernel's read-ahead window.
    """
    if sys.platform == "linux":
        with path.open("rb", buffering=0) as file:
            for start in range(offset, offset + num_bytes, _READ_AHEAD_BYTES):
                os.posix_fadvise(file.fileno(), start, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)


def sync_file(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut. Windows and some network drives cannot; their error is ignored."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    retry_while_locked(lambda: source.replace(target))
    sync_folder(target.parent)


def remove_file(path: Path) -> None:
    retry_while_locked(lambda: path.unlink(missing_ok=True))


def remove_folder(folder: Path) -> None:
    if folder.exists():
        retry_while_locked(lambda: shutil.rmtree(folder))


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically, so that a reader finds the old content or the new, even after a power cut."""
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and synced. A symbolic link is followed."""
    path = path.resolve() if path.is_symlink() else path
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            sync_file(file)
        rename(draft, path)
    finally:
        remove_file(draft)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `target`, to fill and then `publish`. If it is not published, it is removed."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    draft.mkdir()  # Parents are not created, since one that has just been moved away must not reappear.
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder, and remove it afterwards if possible.

    tempfile's own would raise, and so fail finished work, if a virus scanner held a file in it.
    """
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            remove_folder(folder)


def publish(draft: Path, target: Path) -> None:
    """Sync a filled folder and rename it to `target`, which must be absent or an empty folder."""
    sync_folder(draft)
    if target.exists():
        target.rmdir()
    rename(draft, target)


def retry_while_locked(operation: Callable[[], object], refusal: type[Exception] = PermissionError) -> None:
    """Run `operation`, and retry it for a few seconds while it raises `refusal`.

    On Windows a virus scanner holds each new file for a moment, and renaming or deleting it fails meanwhile.
    """
    for pause_seconds in _SCANNER_PAUSES_SECONDS:
        try:
            operation()
        except refusal:
            time.sleep(pause_seconds)
        else:
            return
    operation()


# Memory


def ram_total_and_free(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[int, int]:
    """Return the total and the free RAM in bytes, within a container's limits. psutil alone reports the host's."""
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for limit, used in _cgroup_limits(cgroup_root, membership):
        total, free = min(total, limit), min(free, max(limit - used, 0))
    return total, free


def _cgroup_limits(root: Path, membership: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage, in bytes, of each memory cgroup that contains this process.

    The file cache is not counted as usage, since the kernel drops it on demand.
    """
    lines = membership.read_text(encoding="utf-8").splitlines() if membership.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers == "":
            top, limit_file, use_file, prefix = root, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            top, limit_file, use_file, prefix = (
                root / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # Not mounted here, or a limit of "max".
                limit, used = (int((folder / name).read_bytes()) for name in (limit_file, use_file))
                counts = dict(row.split() for row in (folder / "memory.stat").read_text(encoding="ascii").splitlines())
                yield limit, used - sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def resident_bytes(pid: int | None = None) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def private_resident_bytes() -> int:
    """Return this process's resident memory less mapped files, which are shared and which the system counts as free."""
    memory = psutil.Process().memory_info()
    return int(min(memory.rss - getattr(memory, "shared", 0), getattr(memory, "private", memory.rss)))


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":  # noqa: RET505 (mypy follows platforms only through elif)
        # getrusage would report the parent's peak, which a process inherits.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def count_memory_kills() -> int:
    """Return how many processes Linux's out-of-memory killer has killed, or 0 on other systems."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_bytes().split(b"\noom_kill ")[1].split()[0])
    return 0


class Mapping(mmap.mmap):
    """A memory map that calls `before_release` just before it is unmapped. A weak reference would fire too late."""

    before_release: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.before_release:
            self.before_release()


def anonymous_mapping(num_bytes: int) -> Mapping:
    """Allocate zeroed memory that returns to the system the moment it is dropped, which the heap does not promise."""
    if sys.platform == "win32":
        return Mapping(-1, num_bytes)
    else:  # noqa: RET505
        return Mapping(-1, num_bytes, flags=mmap.MAP_PRIVATE)


def keep_freed_memory(num_bytes: int) -> None:
    """Let glibc's heap keep up to `num_bytes` of freed memory for reuse.

    Fresh pages cost time, but kept ones make the peak harder to predict.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, num_bytes)
        ctypes.CDLL(None).mallopt(mmap_threshold, min(num_bytes // 8, 2**25))


def has_amd_processor() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text(encoding="ascii") if cpuinfo.exists() else platform.processor())


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def has_windows_driver() -> bool:
    """Return whether GPUs use the Windows driver, as they also do under WSL. It spills into RAM when VRAM is full."""
    return IS_WINDOWS or "microsoft" in platform.release().lower()


def can_pin_memory() -> bool:
    """Return whether it is safe to use pinned (page-locked) memory.

    Windows and WSL allow little of it, and one failed request there breaks every later CUDA call.
    """
    return sys.platform == "linux" and not has_windows_driver()
