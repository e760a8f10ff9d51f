"""Real servers on 127.0.0.1, each for the length of a `with` block."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import uvicorn

from tests.support import harness  # noqa: F401 (it names the vocabulary for child processes)

ROOT = Path(__file__).parents[2]
QUIET = {"DO_NOT_TRACK": "1", "NO_PROXY": "127.0.0.1", "PYTHONPATH": str(ROOT)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def answers(url):
    try:
        return httpx.get(url, timeout=2, trust_env=False, verify=False)
    except httpx.TransportError:
        return None


@contextlib.contextmanager
def serving(app, **options):
    """An ASGI app on uvicorn, in a thread of this process. Gives its URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    options = {
        "lifespan": "off",
        "timeout_graceful_shutdown": 1,
        "interface": "asgi3",
        "proxy_headers": False,
        **options,
    }
    config = uvicorn.Config(app, log_level="critical", **options)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(10)


class Process:
    """A command that serves on a free port. `{port}` in its arguments stands for that port."""

    def __init__(self, *command, ready="/", env=None, seconds=30):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [str(part).replace("{port}", str(self.port)) for part in command]
        self._ready, self._seconds, self._env = ready, seconds, {**os.environ, **QUIET, **(env or {})}

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        self.child = subprocess.Popen(
            self._command, stdout=self._log, stderr=subprocess.STDOUT, env=self._env, cwd=ROOT, start_new_session=True
        )
        try:
            wait_for(lambda: self.child.poll() is not None or answers(self.url + self._ready), self._seconds)
            assert self.child.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)  # its own group: workers that it left behind
        self.child.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def cpu_seconds(self):
        threads = Path(f"/proc/{self.child.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def status(self, field):
        """A number from /proc, such as VmRSS in KiB."""
        lines = Path(f"/proc/{self.child.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


def proxy(upstream, *flags, env=None):
    command = [sys.executable, "-m", "harmony_sse", "serve", "--upstream", upstream, "--port", "{port}", *flags]
    return Process(*command, ready="/harmony-sse/health", env=env)


def on_uvicorn(app, *flags, ready="/"):
    command = [sys.executable, "-m", "uvicorn", app, "--port", "{port}", "--no-access-log", "--log-level", "warning"]
    return Process(*command, *flags, ready=ready)
