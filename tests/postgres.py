"""A throwaway PostgreSQL server on loopback, or on an address of a test's own network."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg


def programs():
    """Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        raise RuntimeError("PostgreSQL's initdb was not found. Install the server: apt-get install postgresql")
    return Path(initdb).parent


class Server:
    def __init__(self, folder, host):
        self._folder, self._host, self._numbers = folder, host, itertools.count()
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._run("initdb", "--auth=trust", "--username=rollbook", "--encoding=UTF8", "--no-locale", "--no-sync")
        Path(folder, "data/pg_hba.conf").write_text("host all all samenet trust\n")

    def start(self):
        options = f"-p {self.port} -c listen_addresses={self._host} -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "--log", f"{self._folder}/log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, database):
        return f"postgresql://rollbook@{self._host}:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        name = f"book{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def server(host="127.0.0.1"):
    with tempfile.TemporaryDirectory(prefix="rollbook-postgres-") as folder:
        running = Server(folder, host)
        running.start()
        try:
            yield running
        finally:
            running.crash()
