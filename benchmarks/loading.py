"""The `loading` case: the input pipeline alone, in examples per second of CPU time, with 36 x 2048 features."""

import binascii
import functools
import io
import itertools
import multiprocessing
import struct
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
import pybase64
from isal import isal_zlib

from benchmarks import tweet_like
from benchmarks.results import summarised
from benchmarks.stored_forms import StoredForms
from vlp_jax import catalogue
from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Cursor, Mixture, PackStream, Position, Source, StepInfo
from vlp_jax.train import config
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.loader import load_steps
from vlp_jax.train.memory import keep_freed_memory

_IMAGES, _POSTS = 1760, 16_384
_FED_PACKS_PER_STEP, _FED_STEPS = 6, 16  # One GPU's share of a published step.
_ENDLESS = 10**9


class _Preset(NamedTuple):
    sources: Sequence[Source]
    workers: int
    data: Path


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Each rate and share is that of the preset's slowest objective, and `ratio` is the lower of the two shares."""
    log.info("Writing the data in each form.")
    forms = StoredForms(scratch, _IMAGES)
    presets = _presets(forms, scratch)
    texts, archives = forms.base64_texts(), forms.records(compressed=True)
    results = []
    # A process of its own, set up as a Grain worker is. This one has JAX's threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory) as worker:
        for _ in range(rounds):
            result: dict[str, float] = {}
            for name, (sources, workers, data) in presets.items():
                rates, shares = {}, []
                for source in sources:
                    _read_through(data)
                    bare = _bare_decoding(name, source, texts, archives)
                    rates[source.objective], share = worker.submit(_worker_rate, source, workers, bare).result()
                    shares.append(share)
                log.info(f"{name}: {', '.join(f'{objective} {rate:,.0f}' for objective, rate in rates.items())}")
                result[name] = min(rates.values())
                if bare:
                    result[f"{name}_share"], result[f"{name}_share_of_our_decoder"] = np.min(shares, 0).tolist()
            results.append({"ratio": min(result["tsv_share"], result["compressed_lmdb_share"])} | result)
    fed = _fed_rates(presets["store"], rounds)
    return summarised([one | other for one, other in zip(results, fed, strict=True)]) | {"images": _IMAGES}


def _presets(forms: StoredForms, scratch: Path) -> dict[str, _Preset]:
    towers = {"model.text.init": "", "model.cls_concat": "add"}  # With fusion, every objective reads the regions.
    store = forms.store()
    return {
        "store": _preset("pretrain", store, forms.vocab, towers),
        "lmdb": _preset("pretrain", forms.lmdb(compressed=False), forms.vocab, towers),
        "compressed_lmdb": _preset("pretrain", forms.lmdb(compressed=True), forms.vocab, towers),
        "tsv": _preset("oscar_caption", forms.tsv(), forms.vocab, {}),
        "uniter_store": _preset("uniter_pretrain", store, forms.vocab, {}),
        "mabsa_store": _preset("mabsa_pretrain", *tweet_like.write(scratch / "posts", "train", _POSTS), {}),
    }


def _preset(name: str, data: Path, vocab: Path, further: dict[str, str]) -> _Preset:
    kind, overrides = catalogue.recipes()[name], {"data.path": str(data), "tokenizer": str(vocab), "init": ""} | further
    overrides = {"data.held_out": "0", **overrides}
    settings = config.check_settings(kind.settings_type, config.read_config(f"{name}:base", overrides))
    return _Preset(kind(settings, kind.starting_model(settings).card).sources(), settings.data.workers, data)


def _read_through(folder: Path) -> None:
    """Brings the files into the page cache, since the disk is not what is measured."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


class _Bare(NamedTuple):
    decoders: tuple[Callable[[Any], object], ...]  # Python's own, which the originals use, and ours
    records: Sequence[Any]

    def seconds(self, count: int) -> np.ndarray:
        marks = [time.process_time()]
        for decode in self.decoders:
            for record in itertools.islice(itertools.cycle(self.records), count):
                decode(record)
            marks.append(time.process_time())
        return np.diff(marks)


def _bare_decoding(form: str, source: Source, texts: Sequence[bytes], archives: Sequence[bytes]) -> _Bare | None:
    """Of bytes that are in memory already, and of no array that the objective leaves unread."""
    if form == "compressed_lmdb":
        names = ["features", "norm_bb", *["soft_labels"] * source.objective.startswith("mrc")]
        return _Bare(
            (_inflate, functools.partial(_inflate, quickly=True)),
            [[_deflated(archive, name) for name in names] for archive in archives],
        )
    return (
        _Bare((binascii.a2b_base64, functools.partial(pybase64.b64decode, validate=True)), texts)
        if form == "tsv"
        else None
    )


def _deflated(archive: bytes, name: str) -> tuple[bytes, int]:
    """A member's stream, and the size that it inflates to."""
    member = zipfile.ZipFile(io.BytesIO(archive)).getinfo(f"{name}.npy")
    start = member.header_offset + 30 + sum(struct.unpack_from("<2H", archive, member.header_offset + 26))
    return archive[start : start + member.compress_size], member.file_size


def _inflate(members: Sequence[tuple[bytes, int]], quickly: bool = False) -> list[bytes]:
    decompress: Any = isal_zlib.decompress if quickly else zlib.decompress
    return [decompress(stream, -zlib.MAX_WBITS, size) for stream, size in members]


def _worker_rate(source: Source, workers: int, bare: _Bare | None) -> tuple[float, np.ndarray]:
    """And its shares of bare decoding, which takes turns with it. Each worker plans all packs, and loads its own."""
    stream, cursor, packs = PackStream(source.task, source.name, 0), Cursor(), 0
    stream.load(cursor)  # This opens the files.
    while cursor.epoch == cursor.window == 0:  # A whole window, since it is planned at once.
        cursor, packs = stream.after(cursor), packs + 1
    mixture, examples, seconds, bare_seconds = Mixture([source], 0, 1, Position(), packs), 0, 0.0, np.zeros(2)
    for number in range(0, packs, workers):
        began = time.process_time()
        loaded = mixture[number][1].examples
        seconds += time.process_time() - began
        examples += loaded
        bare_seconds += bare.seconds(loaded) if bare else 0
    return examples / seconds, bare_seconds / seconds


def _fed_rates(preset: _Preset, rounds: int) -> list[dict[str, float]]:
    """Of this process, which stacks the packs and puts them on the device, and of the Grain worker that sends them."""
    mixture, results = Mixture(preset.sources, 0, _FED_PACKS_PER_STEP, Position(), _ENDLESS), []
    with load_steps(mixture, 1, make_mesh(1)) as steps:
        _take(steps, _FED_STEPS // 2)
        for _ in range(rounds):
            _read_through(preset.data)
            own, children = time.process_time(), _seconds_of_children()
            examples = _take(steps, _FED_STEPS)
            own, children = time.process_time() - own, _seconds_of_children() - children
            results.append({"trainer": examples / own, "store_with_sending": examples / children})
    return results


def _take(steps: Iterator[tuple[Pack, StepInfo]], count: int) -> int:
    """Returns the number of examples."""
    return sum(jax.block_until_ready(step)[1].examples for step in itertools.islice(steps, count))


def _seconds_of_children() -> float:
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, psutil.Process().children()))
