"""The `serve` case: a query to `vlp-jax serve` against the text tower alone, and then many clients at once."""

import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import rounded, summarised
from benchmarks.search_command import write_index
from vlp_jax import opening
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.console import log
from vlp_jax.precision import activation_dtype

_PHOTOS = 100_000
_QUERIES_A_ROUND = 20
_CLIENTS, _LOAD_SECONDS = 16, 60
_texts = (f"a brown dog runs through deep snow {number}" for number in itertools.count())  # None is asked twice.


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Time both sides in turn, query by query. The ratio is the tower's time divided by that of a whole request."""
    write_index(scratch / "index", _PHOTOS)
    model = opening.load_dual_encoder(DEFAULT_MODEL)
    model.warm_up(images=False)
    with _server(scratch / "index") as (process, port), contextlib.closing(_connect(port)) as connection:
        request, tower = (lambda: _search(connection, next(_texts))), (lambda: model.embed_texts([next(_texts)]))
        request()

        def one_round() -> dict[str, float]:
            pairs = [(_seconds(request), _seconds(tower)) for _ in range(_QUERIES_A_ROUND)]
            seconds, tower_seconds = map(statistics.median, zip(*pairs, strict=True))
            log.info(f"{1e3 * seconds:.1f} ms against the tower's {1e3 * tower_seconds:.1f} ms")
            return {"ratio": tower_seconds / seconds, "seconds": seconds, "baseline_seconds": tower_seconds}

        results = summarised([one_round() for _ in range(rounds)])
        return results | _under_load(process, port) | {"precision": activation_dtype("auto").name}


def _under_load(process: psutil.Process, port: int) -> dict[str, Any]:
    """Let each client ask again as soon as it has its answer, and watch the server's memory."""
    end = time.monotonic() + _LOAD_SECONDS

    def client(number: int) -> list[float | None]:
        times: list[float | None] = []
        with contextlib.closing(_connect(port)) as connection:
            while time.monotonic() < end:
                try:
                    times.append(_seconds(lambda: _search(connection, f"client {number} asks for dog {len(times)}")))
                except (OSError, http.client.HTTPException):
                    times.append(None)
                    connection.close()
        return times

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = pool.map(client, range(_CLIENTS))
        megabytes = []
        while time.monotonic() < end:
            megabytes.append(round(process.memory_info().rss / 1e6))
            time.sleep(_LOAD_SECONDS / 6)
        times = list(itertools.chain.from_iterable(clients))
    answered = [seconds for seconds in times if seconds is not None]
    return {
        "requests": len(times),
        "errors": len(times) - len(answered),
        "requests_per_second": rounded(len(answered) / _LOAD_SECONDS),
        "slowest_seconds": rounded(max(answered)),
        "resident_mb": [*megabytes, round(process.memory_info().rss / 1e6)],
    }


@contextlib.contextmanager
def _server(index: Path) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-m", "vlp_jax.cli", "serve", str(index), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in process.stdout or ())
            yield psutil.Process(process.pid), int(next(filter(None, ports))[1])
        finally:
            process.terminate()


def _connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=30)


def _search(connection: http.client.HTTPConnection, text: str) -> None:
    connection.request("GET", f"/api/search?{urllib.parse.urlencode({'q': text, 'top': 10})}")
    response = connection.getresponse()
    hits = json.load(response)
    if response.status != 200 or len(hits) != 10:
        raise http.client.HTTPException(f"status {response.status}: {hits}")


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
