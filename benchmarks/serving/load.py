"""What the serving benchmarks share: servers on the loopback, a light client, and real sentences."""

import asyncio
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics


def sentences(count):
    """From Python's own manual, of 3 to 60 words."""
    found = re.findall(r"[A-Z][a-z][^.=*>]+\.(?= )", " ".join(" ".join(topics.values()).split()))
    chosen = sorted({each for each in found if 3 <= len(each.split()) <= 60})
    return random.Random(0).sample(chosen, count)


class Client:
    """One connection. It shares its cores with the server, so it does no more than it must."""

    def __init__(self, port):
        self.port, self.writer = port, None

    async def send(self, path, body):
        if self.writer is None:
            self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self.writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)

    async def post(self, path, body):
        await self.send(path, body)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        content = await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        if b"connection: close" in head:
            self.close()
        return int(head[9:12]), content

    def close(self):
        if self.writer:
            self.writer.close()
        self.writer = None


async def timed(port, path, bodies, clients):
    """The seconds that all the requests take, and each one's answer and latency."""
    pending, results = iter(enumerate(bodies)), {}

    async def work():
        with contextlib.closing(Client(port)) as client:
            for number, body in pending:
                start = time.perf_counter()
                status, content = await client.post(path, body)
                assert status == 200, content
                results[number] = content, time.perf_counter() - start

    start = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    return time.perf_counter() - start, [results[number] for number in sorted(results)]


@contextlib.contextmanager
def running(*command):
    """Yields the port and the process of a server that takes --port, once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": None if command[0] == sys.executable else subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{command[0]} ended"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port, process
        finally:
            process.kill()


def ours(*packages):
    return running(sys.executable, "-m", "buildtool", "serve", *packages)


def usage(process="self"):
    """Anonymous memory in MB, and threads."""
    status = Path(f"/proc/{process}/status").read_text()
    kilobytes, threads = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("RssAnon", "Threads"))
    return round(kilobytes / 1000), threads
