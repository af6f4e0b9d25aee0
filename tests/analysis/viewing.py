"""A real `rollbook view` process, and real Chromium."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--window-size=1280,900"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Viewer:
    def __init__(self, address, pid):
        self.address, self.pid = address, pid

    def request(self, path, body=None, headers=()):
        connection = HTTPConnection(urlsplit(self.address).netloc, timeout=30)
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            return response.status, response.read()

    def ask(self, route, **parameters):
        return json.loads(self.request(f"/api/{route}?{urlencode(parameters)}")[1])

    def sql(self, query):
        return json.loads(self.request("/api/sql", {"query": query})[1])


@contextmanager
def viewer(*runs):
    command = [sys.executable, "-m", "rollbook.cli", "view", *map(str, runs), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Viewer(process.stdout.readline().split()[1], process.pid)
        finally:
            process.send_signal(signal.SIGINT)


def chromium():
    from selenium import webdriver

    paths = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(paths):
        raise RuntimeError("These tests need a browser: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = paths[0]
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in (*FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(paths[1]))
    browser.implicitly_wait(20)
    return browser
