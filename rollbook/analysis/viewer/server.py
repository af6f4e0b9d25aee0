"""The viewer's HTTP routes. They are read-only, and private to the page in static/."""

import contextlib
import itertools
import json
import os
import socket
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO, Annotated, Literal

import uvicorn
from fastapi import Body, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRouter
from fastapi.staticfiles import StaticFiles

from rollbook.analysis import compare, doctor, result_files, show
from rollbook.analysis.runs import StoredRun
from rollbook.analysis.status import status
from rollbook.analysis.viewer import curves, group_detail, group_list, group_summaries, served, tasks
from rollbook.analysis.views import VIEWS
from rollbook.buffer.storages.sandboxed_sql import sandboxed_cursor, sandboxed_queries
from rollbook.errors import RollbookError

SQL_SECONDS = 5.0
SQL_ROWS, MAX_SQL_ROWS = 500, 5000
SQL_VALUE_CHARACTERS = 4000
DOWNLOAD_SECONDS = 600.0
COMPARED_TASKS = 50

Cursor = Annotated[int, Query(ge=0, lt=2**40)]
Statement = Annotated[str, Body(embed=True, max_length=100_000)]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class DoctorJob:
    """Runs the doctor's checks in a thread, so that its page loads at once and shows findings as they arrive."""

    def __init__(self, run: StoredRun) -> None:
        self.results: list[doctor.CheckResult] = []
        self.error: str | None = None
        self.thread = threading.Thread(target=self._run, args=(run,), daemon=True)
        self.thread.start()

    def _run(self, run: StoredRun) -> None:
        try:
            with run.open() as storage:
                for result in doctor.run_checks(storage):
                    self.results.append(result)
        except Exception as error:
            self.error = str(error)


def serve(runs: Sequence[StoredRun], port: int) -> None:
    """Serve the viewer on loopback until Ctrl-C."""
    app = make_app(runs)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RollbookError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try --port 0.") from error
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl-C stops the viewer.", flush=True)
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


def make_app(runs: Sequence[StoredRun]) -> FastAPI:
    """Build the viewer's app. Each request opens the buffer separately, so that a slow one does not block others."""
    app = FastAPI(openapi_url=None)
    app.state.runs = {run.name: run for run in runs}
    app.state.decoders = {run.name: group_detail.TokenDecoder(*run.models) for run in runs}
    app.state.decoders[runs[0].name].load()
    app.state.doctor_jobs = {}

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
    app.add_exception_handler(RequestValidationError, _explain_invalid_request)  # type: ignore[arg-type]
    app.include_router(api)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _find_run(request: Request, run: str = "") -> StoredRun:
    """Return the run that a request names, or else the first."""
    runs: dict[str, StoredRun] = request.app.state.runs
    if run and run not in runs:
        raise RollbookError(f"This viewer has no run named {run}. It shows {', '.join(runs)}.")
    return runs[run] if run else next(iter(runs.values()))


Run = Annotated[StoredRun, Depends(_find_run)]
api = APIRouter(prefix="/api")


@api.get("/runs")
def list_runs(request: Request) -> Response:
    runs: dict[str, StoredRun] = request.app.state.runs
    configured = {name: run for name, run in runs.items() if run.settings}
    settings = compare.setting_differences(list(configured.values()))
    return _json({"runs": list(runs), "configured": list(configured), "settings": settings})


@api.get("/overview")
def overview(run: Run, metric: Annotated[list[str], Query(max_length=32, default_factory=list)]) -> Response:
    with run.open() as storage:
        summary = {"run": run.name, "status": storage.read(status), "waiting": storage.read(served.count_waiting)}
        return _json(summary | storage.read(curves.read_curves, metric))


@api.get("/groups")
def list_groups(run: Run, search: Annotated[group_list.Search, Query()]) -> Response:
    with run.open() as storage:
        group_pks, cursor = group_list.search(storage, search)
        return _json({"groups": storage.read(group_summaries.summaries, group_pks, search.text), "before": cursor})


@api.get("/group")
def group(request: Request, run: Run, id: str, start: Cursor = 0) -> Response:
    with run.open() as storage:
        history = storage.read(show.read_group_history, id)
    return _json(group_detail.group_page(history, start, request.app.state.decoders[run.name]))


@api.get("/task")
def task(run: Run, id: str) -> Response:
    with run.open() as storage:
        return _json(storage.read(tasks.describe_task, id))


@api.get("/task_groups")
def task_groups(run: Run, id: str, before: Cursor = 0) -> Response:
    with run.open() as storage:
        group_pks, cursor = group_list.shorten(group_list.search_task(storage, id, before), tasks.PAGE_GROUPS)
        return _json({"groups": storage.read(tasks.groups_with_episodes, group_pks, id), "before": cursor})


@api.get("/difficulty")
def difficulty(run: Run) -> Response:
    sampler = run.settings.get("tasks", {}).get("sampler")
    options = sampler if isinstance(sampler, dict) else {}
    pass_reward = options.get("pass_reward", 1.0 if sampler else run.pass_reward)
    with run.open() as storage:
        return _json(storage.read(tasks.difficulty, pass_reward, options.get("by")))


@api.get("/served")
def served_episodes(run: Run) -> Response:
    with run.open() as storage:
        return _json(storage.read(served.waiting_episodes))


@api.get("/compare")
def compare_runs(
    request: Request, first: str, second: str, step: Annotated[int | None, Query(ge=0, lt=2**31)] = None
) -> Response:
    report = compare.compare(_find_run(request, first), _find_run(request, second), step, COMPARED_TASKS)
    examples = report["held_out"]["examples"] if report["held_out"] else []
    for task in itertools.chain(*examples):
        for episode in task["episodes"]:
            episode["thinking"], episode["answer"] = group_detail.split_thinking(episode.pop("response"), {})
    return _json(report)


@api.get("/doctor")
def findings(request: Request, run: Run, again: bool = False) -> Response:
    jobs: dict[str, DoctorJob] = request.app.state.doctor_jobs
    if run.name not in jobs or (again and not jobs[run.name].thread.is_alive()):
        jobs[run.name] = DoctorJob(run)
    job = jobs[run.name]
    job.thread.join(0.3)
    progress = {"running": job.thread.is_alive(), "checks": len(doctor.CHECKS), "failure": job.error}
    return _json({**progress, "results": list(map(asdict, job.results))})


@api.get("/views")
def views() -> Response:
    return _json(VIEWS)


@api.post("/sql")
def sql(run: Run, query: Statement, limit: Annotated[int, Query(ge=1, le=MAX_SQL_ROWS)] = SQL_ROWS) -> Response:
    with run.open() as storage, sandboxed_queries(storage, SQL_SECONDS, SQL_VALUE_CHARACTERS) as select:
        columns, rows = select(query, limit + 1)
    # JavaScript would round an integer that a double cannot hold.
    shown = [[str(value) if isinstance(value, int) and abs(value) > 2**53 else value for value in row] for row in rows]
    return _json({"columns": columns, "rows": shown[:limit], "more": len(rows) > limit})


@api.post("/download")
def download(run: Run, query: Statement, format: Literal["csv", "tsv", "json"]) -> Response:
    """Send a whole result. It is written to a file first, so that a failing query never passes as a shorter result."""
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline=""))
        with run.open() as storage, sandboxed_cursor(storage, query, DOWNLOAD_SECONDS) as (columns, rows):
            result_files.WRITERS[format](file, columns, rows)
        cleanup.pop_all()
    return StreamingResponse(_read_and_close(file), media_type="text/plain")


def _read_and_close(file: IO[str]) -> Iterator[str]:
    with file:
        file.seek(0)
        while text := file.read(2**20):
            yield text


def _explain_invalid_request(_: Request, error: RequestValidationError) -> Response:
    return _json({"error": " ".join(f"{detail['loc'][-1]}: {detail['msg']}." for detail in error.errors())}, 400)


def _json(value: object, status_code: int = 200) -> Response:
    """Return a JSON response in ASCII, because a record's text may hold a lone surrogate, which UTF-8 cannot encode."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:  # An SQL query can return infinity, which JSON lacks. It is sent as a string.
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return Response(text, status_code, media_type="application/json")
