"""The viewer's HTTP routes. They are read-only, and private to the page in static/."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import sqlalchemy as sa
import uvicorn
from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles

from rollbook.analysis import doctor, show
from rollbook.analysis.doctor.context import Finding
from rollbook.analysis.status import status
from rollbook.analysis.viewer import group_detail, group_list
from rollbook.buffer.schema import measurements
from rollbook.buffer.storages.base import Storage
from rollbook.buffer.storages.database import Database
from rollbook.buffer.storages.sandboxed_sql import sandboxed_queries
from rollbook.coordinator import run_state
from rollbook.errors import RollbookError
from rollbook.utils.text import sanitize_text

SQL_SECONDS = 5.0
SQL_ROWS = 500
SQL_VALUE_CHARACTERS = 4000
CURVE_POINTS = 300
DEFAULT_METRICS = (
    "rollout/reward",
    "eval/reward",
    "eval/loss",
    "eval/win_rate",
    "train/loss",
    "rollout/truncated",
    "rollout/response_tokens",
    "rollout/entropy",
    "train/logprob_gap",
    "train/grad_norm",
    "time/step",
)

OpenStorage = Callable[[], AbstractContextManager[Storage]]
Cursor = Annotated[int, Query(ge=0, lt=2**40)]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class DoctorJob:
    """Runs the doctor's checks in a thread, so that its page loads at once and shows findings as they arrive."""

    def __init__(self, open_storage: OpenStorage) -> None:
        self.results: list[Finding | None] = []
        self.error: str | None = None
        self.thread = threading.Thread(target=self._run, args=(open_storage,), daemon=True)
        self.thread.start()

    def _run(self, open_storage: OpenStorage) -> None:
        try:
            with open_storage() as storage:
                for result in doctor.run_checks(storage):
                    self.results.append(result)
        except Exception as error:
            self.error = str(error)


def serve(run_name: str, open_storage: OpenStorage, models: list[str], port: int) -> None:
    """Serve the viewer on loopback until Ctrl-C. The first of `models` with a tokenizer decodes tokens."""
    decoder = group_detail.TokenDecoder(*models)
    decoder.load()
    app = make_app(run_name, open_storage, decoder)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RollbookError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try --port 0.") from error
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl-C stops the viewer.", flush=True)
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


def make_app(run_name: str, open_storage: OpenStorage, decoder: group_detail.TokenDecoder) -> FastAPI:
    """Build the viewer's app. Each request opens the buffer separately, so that a slow one does not block others."""
    app = FastAPI(openapi_url=None)
    doctor_job: DoctorJob | None = None

    @app.middleware("http")
    async def secure(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        is_other_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_other_site and request.url.path.startswith("/api"):
            return _json({"error": "Requests from other sites are not allowed."}, 403)
        response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.add_exception_handler(RollbookError, lambda _, error: _json({"error": str(error)}, 400))

    @app.get("/api/overview")
    def overview(metric: Annotated[list[str], Query(max_length=32, default_factory=list)]) -> Response:
        with open_storage() as storage:
            return _json({"run": run_name, "status": storage.read(status), **storage.read(read_curves, metric)})

    @app.get("/api/groups")
    def groups(kind: str = "", text: str = "", where: str = "", before: Cursor = 0) -> Response:
        with open_storage() as storage:
            group_pks, cursor = group_list.search(storage, group_list.build_condition(kind, text, where), before)
            return _json({"groups": storage.read(group_list.summaries, group_pks), "before": cursor})

    @app.get("/api/group")
    def group(id: str, start: Cursor = 0) -> Response:
        with open_storage() as storage:
            return _json(group_detail.group_page(storage.read(show.read_group_history, id), start, decoder))

    @app.get("/api/task")
    def task(id: str, before: Cursor = 0) -> Response:
        with open_storage() as storage:
            group_pks, cursor = group_list.search_task(storage, id, before)
            return _json({"groups": storage.read(group_list.summaries_with_responses, group_pks, id), "before": cursor})

    @app.get("/api/doctor")
    def findings(again: bool = False) -> Response:
        nonlocal doctor_job
        if doctor_job is None or (again and not doctor_job.thread.is_alive()):
            doctor_job = DoctorJob(open_storage)
        job = doctor_job
        job.thread.join(0.3)
        progress = {"running": job.thread.is_alive(), "checked": len(job.results), "checks": len(doctor.CHECKS)}
        return _json({**progress, "findings": list(map(asdict, filter(None, job.results))), "failure": job.error})

    @app.post("/api/sql")
    def sql(query: Annotated[str, Body(embed=True, max_length=100_000)]) -> Response:
        with open_storage() as storage, sandboxed_queries(storage, SQL_SECONDS, SQL_VALUE_CHARACTERS) as select:
            columns, rows = select(query, SQL_ROWS + 1)
        return _json({"columns": columns, "rows": rows[:SQL_ROWS], "more": len(rows) > SQL_ROWS})

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def read_curves(db: Database, extra_metrics: list[str]) -> dict[str, object]:
    """Return the downsampled curves of the default and the extra metrics, and the names of all metrics.

    A point covers a range of steps. It holds the last step and the mean, minimum and maximum, so spikes stay visible.
    """
    step, name, value = measurements.c["step", "name", "value"]
    curves: dict[str, list[list[float]]] = {sanitize_text(key): [] for key in (*DEFAULT_METRICS, *extra_metrics)}
    bucket = sa.literal_column(f"step / {run_state.last_step(db) // CURVE_POINTS + 1}", sa.BigInteger)
    query = sa.select(name, sa.func.max(step), sa.func.avg(value), sa.func.min(value), sa.func.max(value))
    for metric, *point in db.execute(query.where(name.in_(list(curves)), value.is_not(None)).group_by(name, bucket)):
        curves[metric].append(point)
    return {
        "curves": {metric: sorted(points) for metric, points in curves.items() if points},
        "metrics": sorted(db.execute(sa.select(name).distinct()).scalars()),
    }


def _json(value: object, status_code: int = 200) -> Response:
    """Return a JSON response in ASCII, because a record's text may hold a lone surrogate, which UTF-8 cannot encode."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:  # An SQL query can return infinity, which JSON lacks. It is sent as a string.
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return Response(text, status_code, media_type="application/json")
