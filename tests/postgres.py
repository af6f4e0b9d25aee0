"""A throwaway PostgreSQL server on loopback, or on an address of a test's own network."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path


def programs():
    """Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    if not initdb:
        raise RuntimeError("PostgreSQL's initdb was not found. Install the server: apt-get install postgresql")
    return Path(initdb).parent


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder, host):
        self._folder, self._host, self._numbers = folder, host, itertools.count()
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        self.port = _free_port()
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
        import psycopg  # Not every environment has it, and tests/conftest.py imports this module.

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


@contextmanager
def pgbouncer(postgres, pool_size):
    """Put PgBouncer in transaction mode before a server. Yield a function that turns a URL into one through it."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        raise RuntimeError("PgBouncer was not found. Install it: apt-get install pgbouncer")
    port = _free_port()
    with tempfile.TemporaryDirectory(prefix="rollbook-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=rollbook\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )
        user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root too.
        with subprocess.Popen([program, "--quiet", "pgbouncer.ini"], cwd=folder, user=user) as process:
            try:
                while True:
                    assert process.poll() is None, "PgBouncer did not start."
                    with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield lambda url: url.replace(f":{postgres.port}/", f":{port}/")
            finally:
                process.kill()
