"""`status`, `show`, `doctor` and `view`."""

import atexit
import contextlib
import dataclasses
import gc
import json
import os
import socket
import time

from rollbook.analysis.status import status
from rollbook.cli import reports, runs
from rollbook.cli.output import printable
from rollbook.errors import RollbookError

WATCH_EVERY = 2.0

atexit.register(gc.freeze)  # collecting the imported modules at exit would take a fifth of `status`'s time


def show_status(run: str, watch: bool, as_json: bool) -> None:
    def text() -> str:
        with runs.open_to_read(run) as storage:  # anew each time: a queue moves to its saved copy when the run ends
            now = storage.read(status)
        return json.dumps(now) if as_json else printable("\n".join(reports.status(now)))

    if not watch:
        print(text())
        return
    from rich.console import Console

    console = Console()
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            latest = text()
            if not as_json:
                console.clear()  # on a terminal only
            print(latest, end="\n" if as_json else "\n\n", flush=True)
            time.sleep(WATCH_EVERY)


def show_group(run: str, group_id: str) -> None:
    from rollbook.analysis import episodes

    with runs.open_to_read(run) as storage:
        reports.emit(reports.group(episodes.describe(storage.read(episodes.find, group_id))))


def show_findings(run: str, as_json: bool) -> bool:
    """Return whether any is serious."""
    from rollbook.analysis import doctor

    with runs.open_to_read(run) as storage:
        found = sorted(filter(None, doctor.examine(storage)), key=lambda finding: not finding.serious)
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in found], indent=1))
    else:
        reports.emit(reports.findings(found, len(doctor.CHECKS), runs.without_password(run)))
    return any(finding.serious for finding in found)


def serve_viewer(run: str, port: int) -> None:
    import uvicorn

    from rollbook.analysis.viewer.replies import Speller
    from rollbook.analysis.viewer.server import make_app

    with runs.open_to_read(run):  # so that a wrong RUN is reported here, and not on the page
        settings = runs.settings_of(run)
    speller = Speller(*([f"{run}/model", settings["model"]["path"]] if settings else []))
    speller.load()
    app = make_app(runs.without_password(run), lambda: runs.open_to_read(run), speller)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RollbookError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try --port 0.") from error
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl-C stops the viewer.", flush=True)
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])
