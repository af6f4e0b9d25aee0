"""Run a program, and record at each of its syncs what a folder holds and how much of that has been synced."""

import os
import signal
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.durability.disk import CrashPoint

REPOSITORY = Path(__file__).parents[2]
TIMEOUT = 300  # seconds for one program


class Recorder:
    """Watches a new, empty folder. Its `points` has one crash point before each sync, and one after each program."""

    def __init__(self, root):
        root.mkdir()
        self.root, self.points = root, []
        self._output = root.with_name(f"{root.name}.log")
        self._descriptors = {}  # Every inode is kept open, so that its number is never given to another file.
        self._root_inode = self._open(root, None)
        self._live, self._synced = {}, {}

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="rollbook-syncs-")
        library, address = (f"{self._scratch.name}/{name}" for name in ("report_syncs.so", "socket"))
        source = Path(__file__).with_name("report_syncs.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
        self._variables = {"LD_PRELOAD": library, "SYNC_RECORDER": address, "PYTHONPATH": str(REPOSITORY)}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(address)
        self._listener.listen()
        self._listener.settimeout(0.05)
        return self

    def __exit__(self, *_):
        self._listener.close()
        self._scratch.cleanup()
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def run(self, command, kill_at=lambda point: False):
        """Run a program to its end. A process is killed instead of syncing if `kill_at` is true for that point."""
        environment, deadline = os.environ | self._variables, time.monotonic() + TIMEOUT
        with self._output.open("a") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=self.root.parent)
        try:
            while process.poll() is None:
                assert time.monotonic() < deadline, self._output.read_text()
                with suppress(TimeoutError), self._listener.accept()[0] as connection:
                    self._record_sync(*map(int, connection.recv(64).split()), kill_at)
        finally:
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL), self._output.read_text()
        self._add_point(None)

    def _record_sync(self, pid, descriptor, kill_at):
        link = Path(f"/proc/{pid}/fd/{descriptor}")
        if not (path := link.readlink()).is_relative_to(self.root):
            return
        point = self._add_point(path.relative_to(self.root))
        if kill_at(point):
            os.kill(pid, signal.SIGKILL)
        elif (inode := link.stat().st_ino) in self._live:  # Otherwise it has been deleted.
            self._synced = self._synced | {inode: self._live[inode]}

    def _add_point(self, syncing):
        output = self._output.read_text()
        folders = self._list_folders()
        while folders != (again := self._list_folders()):  # Another process has renamed something during the scan.
            folders = again
        files = {inode for entries in folders.values() for inode in entries.values()} - folders.keys()
        self._live = folders | {inode: self._read(inode) for inode in files}
        self.points.append(CrashPoint(len(self.points), syncing, output, self._root_inode, self._live, self._synced))
        return self.points[-1]

    def _list_folders(self):
        """Return each folder's entries, as inodes by name."""
        folders, pending = {}, [self._root_inode]
        while pending:
            descriptor = self._descriptors[inode := pending.pop()]
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                folders[inode] = {}
                for name in os.listdir(descriptor):
                    with suppress(FileNotFoundError):
                        folders[inode][name] = self._open(name, descriptor)
                pending += folders[inode].values()
        return folders

    def _open(self, name, folder_descriptor):
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder_descriptor)
        inode = os.fstat(descriptor).st_ino
        if self._descriptors.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _read(self, inode):
        descriptor = self._descriptors[inode]
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return self._live[inode] if self._live.get(inode) == content else content  # Equal contents share memory.
