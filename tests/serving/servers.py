"""`buildtool serve` in a process of its own, on a free port of the loopback."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

# The server must work where these are not installed.
_PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "triton"]))
from buildtool.cli import main
sys.exit(main())
"""


class Server:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().rpartition(" at ")[2].strip()
        assert self.url.startswith("http://127.0.0.1:"), "it did not start"
        self.address = self.url.removeprefix("http://")

    def send(self, path, body=None, headers=None):
        """The connection, on which the answer will come."""
        connection = http.client.HTTPConnection(self.address, timeout=60)
        content = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return answer_on(self.send(path, body, headers))

    def metric(self, name, headers=None, **labels):
        families = text_string_to_metric_families(self.ask("/metrics", headers=headers).content.decode())
        samples = [each for family in families for each in family.samples if each.name == f"buildtool_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        content, is_json = response.read(), response.getheader("content-type") == "application/json"
    return SimpleNamespace(
        status=response.status, headers=response.headers, content=content, json=is_json and json.loads(content)
    )


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-c", _PROGRAM, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
