"""Each guard of the sandbox, tried by a program that is bounded, and so is harmless even if the guard is missing."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest

from rollbook.errors import ConfigError
from rollbook.sandbox import Sandbox, SandboxError, Usage, run
from rollbook.sandbox.bubblewrap import Bubblewrap
from rollbook.sandbox.interpreter import Interpreter
from tests.manual import blocks

SPIN = "import time\nwhile time.process_time() < {}: pass"


class Unconfined(Sandbox):
    """A user's sandbox. It confines nothing, so it also shows that the programs below work without the guards."""

    def __init__(self, folder: str):
        self.folder = folder

    def start(self, arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-S", *arguments], cwd=self.folder, **pipes)


def processes_named(marker):
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


def sleeper(marker):
    """Return code that starts a process in a session of its own, which ends by itself after 20 seconds."""
    command = f"[sys.executable, '-S', '-c', 'import time; print(flush=True); time.sleep(20)', {marker!r}]"
    return f"import subprocess, sys\nsubprocess.Popen({command}, stdout=-1, start_new_session=True).stdout.readline()\n"


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_script_has_its_streams_its_exit_code_and_the_installed_packages():
    source = "import os, sys, psutil\nprint(os.fstat(0).st_size, open('/dev/stdin').read()[-1])\nsys.exit('no')"
    result = run(source, "é" * 200_000)
    assert (result.stdout, result.stderr, result.exit_code, result.limit) == ("400000 é\n", "no\n", 1, None)


def test_there_is_no_network(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.create_connection({server.getsockname()}, 2)"
        assert "ConnectionRefusedError" in run(source).stderr
        assert run(source, sandbox=Unconfined(tmp_path)).exit_code == 0


def test_the_users_files_variables_and_processes_are_hidden(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("hidden")
    monkeypatch.setenv("ROLLBOOK_TEST_SECRET", "hidden")
    paths = [str(secret), __file__, f"/proc/{os.getpid()}"]
    source = f"import os\nprint([os.path.exists(path) for path in {paths}], 'ROLLBOOK_TEST_SECRET' in os.environ)"
    assert run(source).stdout == "[False, False, False] False\n"
    assert run(source, sandbox=Unconfined(tmp_path)).stdout == "[True, True, True] True\n"
    assert "hidden" not in run("print(open('/proc/1/environ').read())").stdout


def test_a_shared_folder_is_read_only_and_the_scratch_folder_is_private(tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "table").write_text("shared")
    source = f"open('note', 'x')\nprint(open('{tmp_path}/table').read())\nopen('{tmp_path}/new', 'w')"
    for _ in range(2):
        result = run(source, sandbox={"name": "bubblewrap", "read_only": [str(tmp_path)]})
        assert result.stdout == "shared\n" and "Read-only file system" in result.stderr
    assert run("import os\nprint(os.access('/', os.W_OK), os.access('/dev', os.W_OK))").stdout == "False False\n"


@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_scratch_space_is_limited(folder):
    source = f"import tempfile\ntempfile.TemporaryFile(dir={folder!r}).write(bytes(3 << 20))"
    assert "No space left" in run(source, sandbox=Bubblewrap(scratch_mb=2)).stderr


def test_memory_is_limited_for_one_process_and_for_all_together():
    sandbox = Bubblewrap(memory_mb=64)
    assert "MemoryError" in run("b'x' * (100 << 20)", sandbox=sandbox).stderr
    source = "import os, time\nos.fork()\nos.fork()\ndata = b'x' * (25 << 20)\ntime.sleep(3)"
    assert run(source, sandbox=sandbox).limit == "memory"


def test_processes_are_limited_even_for_root():
    source = """import os, time
for count in range(1, 20):
    try:
        if os.fork() == 0:
            time.sleep(2)
            os._exit(0)
    except BlockingIOError:
        break
print(count, os.getuid() == 0)"""
    assert run(source, sandbox=Bubblewrap(processes=5)).stdout == "5 False\n"


def test_the_system_calls_that_would_evade_the_limits_are_refused():
    source = """import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
for call in (lambda: libc.unshare(0x10000000), lambda: libc.memfd_create(b'x', 0)):
    print(call(), errno.errorcode[ctypes.get_errno()])"""
    assert run(source).stdout == "-1 ENOSYS\n" * 2
    source = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1, -2]))"
    assert run(source).stdout == "[1, 2]\n"


@pytest.mark.parametrize(
    "source",
    [
        SPIN.format(5),
        "import time\ntime.sleep(5)",
        "import time\nfor _ in range(500): time.sleep(0.01); print(flush=True)",
        "import os, time\nos.close(1)\nos.close(2)\ntime.sleep(5)",
        "import os\nif os.fork(): os.wait()\n" + SPIN.format(5),
    ],
)
def test_time_is_limited(source):
    result = run(source, timeout=0.2)
    assert (result.limit, result.exit_code) == ("time", None)


def test_waiting_for_a_core_does_not_count():
    pin = f"import os\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    # Linux shares a core equally between sessions, whatever their niceness, so it takes several rivals to slow one.
    command = [sys.executable, "-S", "-c", pin + "print(flush=True)\n" + SPIN.format(5)]
    with contextlib.ExitStack() as rivals:
        for _ in range(6):
            rival = rivals.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
            rivals.callback(rival.kill)
            rival.stdout.readline()
        began = time.monotonic()
        result = run(pin + SPIN.format(0.15), timeout=0.5)
        seconds = time.monotonic() - began
    assert result.exit_code == 0 and seconds > 0.5


def test_a_program_that_never_gets_a_core_times_out_in_the_end():
    class Starved(Bubblewrap):
        def usage(self, process):
            return Usage(0.0, 0.0, is_runnable=True, is_over_memory=False)

    assert run("import time; time.sleep(5)", timeout=0.002, sandbox=Starved()).limit == "time"


def test_output_is_limited():
    result = run("for _ in range(40): print('x' * 2**20)")
    assert result.limit == "output" and len(result.stdout) < 20 * 2**20


@pytest.mark.parametrize("ending", ["", "import time; time.sleep(5)"])
def test_nothing_is_left_running(ending):
    marker = uuid.uuid4().hex
    assert run(sleeper(marker) + f"print('started', flush=True)\n{ending}", timeout=0.5).stdout == "started\n"
    assert processes_named(marker) == []


def test_nothing_is_left_running_when_rollbook_is_killed():
    marker = uuid.uuid4().hex
    program = sleeper(marker) + "import time; time.sleep(20)"
    with subprocess.Popen(
        [sys.executable, "-c", f"from rollbook.sandbox import run; run({program!r}, '', 20)"]
    ) as host:
        wait_until(lambda: processes_named(marker))
        host.kill()
    wait_until(lambda: not processes_named(marker))


def test_a_sandbox_outlives_the_thread_that_started_it():
    started = []
    thread = threading.Thread(target=lambda: started.append(Interpreter(Bubblewrap(), "notebook")))
    thread.start()
    thread.join()
    with started[0] as interpreter:
        assert interpreter.ask(b'"import time; time.sleep(0.1); 1 + 1"', 5) == b'"2\\n"'


def test_a_kill_from_outside_is_the_sandboxs_failure():
    class Killed(Bubblewrap):
        def usage(self, process):
            process.send_signal(signal.SIGKILL)

    with pytest.raises(SandboxError, match="ended from outside"):
        run("import time; time.sleep(5)", sandbox=Killed())


def test_a_sandbox_that_cannot_be_set_up_is_refused_with_the_reason(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"cannot be set up.*missing"):
        run("", sandbox={"name": "bubblewrap", "read_only": [str(tmp_path / "missing")]})
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt-get install bubblewrap"):
        run("", sandbox={"name": "bubblewrap", "processes": 7})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match=r"No permissions to create new namespace.*user namespaces"):
        run("", sandbox={"name": "bubblewrap", "processes": 7})


def test_a_config_can_name_the_users_sandbox(tmp_path):
    spec = {"name": f"{__name__}:Unconfined", "folder": str(tmp_path)}
    assert run("import os; print(os.getcwd())", sandbox=spec).stdout == f"{tmp_path}\n"
    assert run("import time; time.sleep(5)", timeout=0.1, sandbox=spec).limit == "time"
    with pytest.raises(ConfigError, match="must be a subclass"):
        run("", sandbox="collections:UserDict")


def test_the_container_in_the_docs_is_started_and_removed(tmp_path, monkeypatch):
    """The `docker` here only logs its calls and starts Python, since the tests have no container engine."""
    (tmp_path / "mine.py").write_text(blocks("docs/code.md", "python")[0])
    script = f'cd {tmp_path}; echo "$1 $3" >> log; [ "$1" = rm ] || exec {sys.executable} -S "${{@: -2}}"'
    (tmp_path / "docker").write_text(f"#!/bin/bash\n{script}")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run("print(6 * 7)", sandbox=f"{tmp_path}/mine.py:Container").stdout == "42\n"
    *_, started, removed = (tmp_path / "log").read_text().splitlines()
    assert removed == started.replace("run", "rm")
