"""The built-in sandbox: Linux namespaces from bubblewrap, with resource limits and a seccomp filter.

The processes are `bwrap` outside, a shell as process 1 inside, and the interpreter as that shell's child. When process
1 ends, the kernel ends every other process inside, and only then does `bwrap` exit.
"""

import contextlib
import functools
import json
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, cast

import psutil
from pydantic import Field, field_validator

from rollbook.plugins import Options
from rollbook.sandbox import seccomp
from rollbook.sandbox.base import Sandbox, SandboxError, Usage

INSTALL = "`apt-get install bubblewrap` or `conda install -c conda-forge bubblewrap`"
NOBODY = 65534
SCRATCH = "/tmp/scratch"
MAX_OPEN_FILES = 256
# Whole prefixes are not shown, because projects live in places such as /usr/src/app.
_SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo"),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)


class _Process(subprocess.Popen[bytes]):
    init: psutil.Process  # process 1 of the sandbox


class Bubblewrap(Options, Sandbox):
    """Runs this interpreter and its installed packages, with no network and none of the user's files or variables."""

    memory_mb: int = Field(1024, ge=32)
    scratch_mb: int = Field(64, ge=1)
    processes: int = Field(32, ge=1)  # Threads count too.
    read_only: tuple[Path, ...] = ()  # further files and folders that programs may read

    @field_validator("read_only")
    @classmethod
    def _are_absolute(cls, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        if relative := [path for path in paths if not path.is_absolute()]:
            raise ValueError(f"{relative[0]} must be an absolute path.")
        return paths

    def start(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        if not (bwrap := shutil.which("bwrap")):
            raise SandboxError(f"bwrap is not installed. It needs Linux. Install it with {INSTALL}")
        is_root = os.geteuid() == 0
        with _pipe() as (rules, rules_writer), _pipe() as (info, info_writer), _pipe() as (gate, gate_writer):
            rules_writer.write(seccomp.compile_filter(platform.machine()))
            rules_writer.close()
            files = {"--seccomp": rules.fileno(), "--info-fd": info_writer.fileno()}
            if is_root:
                files["--userns-block-fd"] = gate.fileno()
            command = [bwrap, *(word for option, fd in files.items() for word in (option, str(fd)))]
            command += [*self._isolation(is_root), *self._mounts(), "--", *self._launcher(is_root), *arguments]
            process = _spawn(command, list(files.values()))
            info_writer.close()
            try:
                process.init = psutil.Process(json.loads(info.read())["child-pid"])
                if is_root:
                    _map_users(process.init.pid)
                    gate_writer.write(b"\n")
            except (OSError, ValueError, psutil.Error) as error:
                gate_writer.close()
                reason = process.communicate()[1].decode(errors="replace").strip() or error
                raise SandboxError(
                    f"{reason}. It needs bubblewrap 0.7 or later ({INSTALL}), and permission to create user "
                    "namespaces, which Docker and Ubuntu withhold by default"
                ) from error
        return process

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            cast(_Process, process).init.kill()
        if process.wait() < 0:  # Nothing inside can signal bwrap.
            raise SandboxError(f"bwrap was ended from outside, by signal {-process.returncode}")

    def usage(self, process: subprocess.Popen[bytes]) -> Usage:
        folders = _numbered_folders(Path(f"/proc/{cast(_Process, process).init.pid}/root/proc"))
        ticks = pages = queued_nanoseconds = 0
        is_runnable = not folders  # The kernel is then taking the sandbox down.
        for folder in folders:
            with contextlib.suppress(OSError):  # A process may end while it is being read.
                ticks += sum(map(int, _stat(folder)[11:15]))  # user and system time, and that of its ended children
                threads = _numbered_folders(folder / "task")
                stats = list(map(_stat, threads))
                pages += max((int(stat[21]) for stat in stats), default=0)  # resident memory, which threads share
                is_runnable |= any(stat[0] in b"RD" for stat in stats)
                queued_nanoseconds += sum(int((thread / "schedstat").read_bytes().split()[1]) for thread in threads)
        is_over_memory = pages * os.sysconf("SC_PAGE_SIZE") > self.memory_mb << 20
        return Usage(ticks / os.sysconf("SC_CLK_TCK"), queued_nanoseconds / 1e9, is_runnable, is_over_memory)

    def _isolation(self, is_root: bool) -> list[str]:
        options = ["--unshare-all", "--unshare-user", "--hostname", "sandbox", "--as-pid-1", "--new-session"]
        options += ["--die-with-parent", "--cap-drop", "ALL"]
        if is_root:  # `setpriv` needs these two, and gives them up.
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        for name, value in _environment().items():
            options += ["--setenv", name, value]
        return options

    def _mounts(self) -> list[str]:
        options = ["--proc", "/proc", "--dev", "/dev"]
        for folder in ("/tmp", "/dev/shm"):
            options += ["--perms", "1777", "--size", str(self.scratch_mb << 20), "--tmpfs", folder]
        options += ["--perms", "0777", "--dir", SCRATCH, "--chdir", SCRATCH]
        paths = [*_visible_paths(), *self.read_only]
        for parent in sorted({parent for path in paths for parent in path.parents[:-1]}):
            options += ["--dir", str(parent)]  # Otherwise only root could pass through them.
        for path in paths:
            options += ["--ro-bind", str(path), str(path)]
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/"]

    def _launcher(self, is_root: bool) -> list[str]:
        """Return the command that leads up to the interpreter's own arguments."""
        # bwrap does not wait for its own process 1, which would leave a zombie in a container that has no init.
        command = ["/bin/sh", "-c", '"$@"; exit $?', "sh"]
        if is_root:  # The kernel exempts root from the limit on processes, even in a user namespace.
            command += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
        processes = self.processes + (not is_root)  # The shell then belongs to the same user.
        command += ["prlimit", f"--as={self.memory_mb << 20}", f"--nproc={processes}"]
        return [*command, f"--nofile={MAX_OPEN_FILES}", "--core=0", os.path.realpath(sys.executable), "-S"]


def _site_packages() -> list[str]:
    return [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]


@functools.cache
def _visible_paths() -> list[Path]:
    bases = (sys.base_prefix, os.path.realpath(sys.base_prefix))
    python = [*(f"{base}/{name}" for base in bases for name in ("lib", "lib64")), os.path.realpath(sys.executable)]
    paths = {Path(path) for path in (*_SYSTEM_PATHS, *python, *_site_packages()) if os.path.exists(path)}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


@functools.cache
def _environment() -> dict[str, str]:
    return {
        "PATH": "/usr/bin:/bin",
        "HOME": SCRATCH,
        "LANG": "C.UTF-8",
        # The interpreter runs with -S, because `.pth` files are slow and point to the user's projects.
        "PYTHONPATH": os.pathsep.join([sysconfig.get_path("stdlib"), *_site_packages()]),
        "PYTHONHASHSEED": "0",  # The order of a set, and so a program's reward, is then the same in every run.
        "PYTHONINTMAXSTRDIGITS": "0",  # Contest tasks read and print numbers of any length.
        # Thread pools and their arenas would use up the limits on a machine with many cores.
        "OMP_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }


def _spawn(command: list[str], pass_fds: list[int]) -> _Process:
    pipe = subprocess.PIPE
    start = functools.partial(_Process, command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=pass_fds)
    return _parent_thread(os.getpid()).submit(start, env={}, cwd="/", start_new_session=True).result()


@functools.cache
def _parent_thread(pid: int) -> ThreadPoolExecutor:
    """Return a thread that lives as long as this process, since `--die-with-parent` follows the thread that forked."""
    return ThreadPoolExecutor(1, "sandbox")


def _map_users(pid: int) -> None:
    """Map every user and group into the sandbox. bwrap would map only root, which leaves no user to switch to."""
    for name in ("uid_map", "gid_map"):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        Path(f"/proc/{pid}", name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[BinaryIO, BinaryIO]]:
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
        yield reader, writer


def _numbered_folders(parent: Path) -> list[Path]:
    try:
        return [parent / name for name in os.listdir(parent) if name.isdigit()]
    except OSError:  # The process has just ended.
        return []


def _stat(folder: Path) -> list[bytes]:
    """Return the fields of a process's `stat` file that follow its name, starting with its state."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
