"""A psycopg connection that saves round trips, and that leaves nothing behind in a session that it shares.

A connection pooler such as PgBouncer may run each transaction in another session, which other clients use too. Behind
one, settings last only for their transaction, and no statement is prepared.
"""

from typing import Any

import psycopg

_SETTINGS = (
    # A client that vanishes during a transaction must not keep its locks for the hours that TCP would take to notice.
    "idle_in_transaction_session_timeout = '60s'",
    "tcp_user_timeout = '60s'",
    "tcp_keepalives_idle = 20",
    "tcp_keepalives_interval = 10",
    "tcp_keepalives_count = 3",
    # Every transaction is written to use an index. Plans made while the tables are small would scan them instead.
    "enable_seqscan = off",
    "enable_hashjoin = off",
    "enable_mergejoin = off",
    "jit = off",
)
# Whatever the server's default level is, a statement must see what was committed while it waited for the lock.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"


class BatchingConnection(psycopg.Connection[Any]):
    """Holds back statements whose results are not needed, and sends them together, before the next one or the commit.

    A transaction that ends with such statements holds their locks for no round trip to the client.
    """

    _deferred: list[str]
    _opening: list[str]

    def set_up(self) -> None:
        self._deferred, self._opening = [], [_BEGIN]
        self.autocommit = True  # `begin` opens the transactions.
        # A pooler makes up the process id that it announces, since its client has no server process to itself.
        if self.execute("SELECT pg_backend_pid()").fetchone() == (self.info.backend_pid,):
            self._deferred += [f"SET {setting}" for setting in _SETTINGS]
            self.send_deferred()
        else:
            self.prepare_threshold = None
            self._opening += [f"SET LOCAL {setting}" for setting in _SETTINGS]

    def begin(self) -> None:
        self._deferred = self._opening.copy()
        self.cursor_factory = _BinaryCursor

    def defer(self, sql: str, parameters: Any = None) -> None:
        self._deferred.append(psycopg.ClientCursor(self).mogrify(sql, parameters) if parameters else sql)

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        self.send_deferred()
        return super().cursor(*arguments, **options)

    def commit(self) -> None:
        self._deferred.append("COMMIT")
        try:
            self.send_deferred()
        except psycopg.Error:
            if not self.closed:
                self.rollback()
            raise

    def rollback(self) -> None:
        self._deferred = []
        super().rollback()

    def send_deferred(self) -> None:
        if self._deferred:
            script, self._deferred = ";".join(self._deferred), []
            psycopg.Cursor(self).execute(script.encode(), prepare=False)


class _BinaryCursor(psycopg.Cursor[Any]):
    """A cursor that receives results in binary. In text format, payloads would be sent in hexadecimal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY
