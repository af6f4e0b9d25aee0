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
from rollbook.cli import formatting
from rollbook.errors import RollbookError
from rollbook.launcher import run_dir
from rollbook.utils.text import escape_control_characters

WATCH_EVERY = 2.0

atexit.register(gc.freeze)  # collecting the imported modules at exit would take a fifth of `status`'s time


def show_status(run: str, watch: bool, as_json: bool) -> None:
    def text() -> str:
        with run_dir.open_readonly(run) as storage:  # anew each time: a queue moves to its saved copy when the run ends
            now = storage.read(status)
        return json.dumps(now) if as_json else escape_control_characters("\n".join(formatting.status_lines(now)))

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
    from rollbook.analysis import show

    with run_dir.open_readonly(run) as storage:
        formatting.print_lines(formatting.group_lines(show.describe(storage.read(show.find, group_id))))


def show_findings(run: str, as_json: bool) -> bool:
    """Return whether any is serious."""
    from rollbook.analysis import doctor

    with run_dir.open_readonly(run) as storage:
        found = sorted(filter(None, doctor.run_checks(storage)), key=lambda finding: not finding.serious)
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in found], indent=1))
    else:
        formatting.print_lines(formatting.finding_lines(found, len(doctor.CHECKS), run_dir.without_password(run)))
    return any(finding.serious for finding in found)


def serve_viewer(run: str, port: int) -> None:
    import uvicorn

    from rollbook.analysis.viewer.group_detail import TokenDecoder
    from rollbook.analysis.viewer.server import make_app

    with run_dir.open_readonly(run):  # so that a wrong RUN is reported here, and not on the page
        settings = run_dir.settings_of(run)
    speller = TokenDecoder(*([f"{run}/model", settings["model"]["path"]] if settings else []))
    speller.load()
    app = make_app(run_dir.without_password(run), lambda: run_dir.open_readonly(run), speller)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RollbookError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try --port 0.") from error
    print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl-C stops the viewer.", flush=True)
    with listener, contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])
