"""The viewer's routes. They are private to the page in `static/`, and none writes."""

import json
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles

from rollbook.analysis import doctor, show
from rollbook.analysis.status import status
from rollbook.analysis.viewer import group_detail, group_list, metrics
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.errors import RollbookError

SQL_SECONDS = 5.0
SQL_ROWS = 500
SQL_CHARACTERS = 4000  # of one value

Opener = Callable[[], AbstractContextManager[Storage]]
Position = Annotated[int, Query(ge=0, lt=2**40)]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class DoctorJob:
    """One pass of the doctor. It runs in a thread, so that its page answers at once and fills in."""

    def __init__(self, opener: Opener) -> None:
        self.results: list[Any] = []
        self.error: str | None = None
        self.thread = threading.Thread(target=self._run, args=(opener,), daemon=True)
        self.thread.start()

    def _run(self, opener: Opener) -> None:
        try:
            with opener() as storage:
                for finding in doctor.run_checks(storage):
                    self.results.append(finding and asdict(finding))
        except Exception as error:
            self.error = str(error)


def make_app(name: str, opener: Opener, speller: group_detail.TokenDecoder) -> FastAPI:
    """Each request opens the buffer anew, so a slow one holds up no other."""
    app = FastAPI(openapi_url=None)
    examinations: list[DoctorJob] = []

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and request.url.path.startswith("/api"):
            return _json({"error": "Other sites may not ask this."}, 403)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.add_exception_handler(RollbookError, lambda _, error: _json({"error": str(error)}, 400))

    @app.get("/api/overview")
    def overview(metric: Annotated[list[str], Query(max_length=32, default_factory=list)]) -> Response:
        with opener() as storage:
            return _json({"run": name, "status": storage.read(status), **storage.read(metrics.curves, metric)})

    @app.get("/api/groups")
    def groups(kind: str = "", text: str = "", where: str = "", before: Position = 0) -> Response:
        with opener() as storage:
            seqs, rest = group_list.search(storage, group_list.condition(kind, text, where), before)
            return _json({"groups": storage.read(group_list.summaries, seqs), "before": rest})

    @app.get("/api/group")
    def group(id: str, start: Position = 0) -> Response:
        with opener() as storage:
            return _json(group_detail.side_by_side(storage.read(show.find, id), start, speller))

    @app.get("/api/task")
    def task(id: str, before: Position = 0) -> Response:
        with opener() as storage:
            seqs, rest = group_list.of_task(storage, id, before)
            return _json({"groups": storage.read(group_list.with_replies, seqs, id), "before": rest})

    @app.get("/api/doctor")
    def findings(again: bool = False) -> Response:
        if not examinations or (again and not examinations[0].thread.is_alive()):
            examinations[:] = [DoctorJob(opener)]
        [latest] = examinations
        latest.thread.join(0.3)
        running = latest.thread.is_alive()
        found = {"findings": list(filter(None, latest.results)), "checked": len(latest.results)}
        return _json({**found, "checks": len(doctor.CHECKS), "running": running, "failure": latest.error})

    @app.post("/api/sql")
    def sql(query: Annotated[str, Body(embed=True, max_length=100_000)]) -> Response:
        with opener() as storage, sandboxed_queries(storage, SQL_SECONDS, SQL_CHARACTERS) as select:
            columns, rows = select(query, SQL_ROWS + 1)
        return _json({"columns": columns, "rows": rows[:SQL_ROWS], "more": len(rows) > SQL_ROWS})

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, because a record's text may hold a lone surrogate."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:  # SQL can make an infinity
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return Response(text, status, media_type="application/json")
