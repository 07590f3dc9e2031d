"""The method of every case against PyTorch: prepare both sides, then time them in turns."""

import abc
import collections
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks import flickr_like
from benchmarks.baseline import Baseline, Call, baseline
from benchmarks.compilations import Compilations
from benchmarks.memory import release_memory, resident_bytes
from benchmarks.results import machine, peak_bytes, rounded, summarised
from benchmarks.trial import Trial, accelerated
from vlp_jax.console import log

Memory = Literal["kept", "claimed", "returned"]

_SETTLED_BYTES = 1e9


class Turn(NamedTuple):
    seconds: float  # for a unit of the case
    flops: float = 0.0  # a second, of those that real tokens need


class Case(abc.ABC):
    """Its constructor writes the data and builds our model."""

    unit: str
    baseline_model: str
    content = flickr_like.CLASSIFIED
    most_layers: int | None = None
    # Where a CPU's memory cannot hold both sides' scratch space, a side either returns it when the other takes over and
    # claims it again in an untimed step, or, if such a step takes too long, returns it after every step.
    memory: Memory = "kept"

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    @abc.abstractmethod
    def prepare(self) -> None:
        """Compiles our side."""

    @abc.abstractmethod
    def our_turn(self, number: int) -> Turn: ...

    @abc.abstractmethod
    def their_turn(self, number: int) -> list[Call]: ...

    def their_warm_up(self) -> list[Call]:
        """Calls that reach every parameter and graph, on a CPU, where they may be small.

        Graphs specialise on an axis of size 1, and with gradients also on whether a batch has over 4,096 slots.
        """
        return self.their_turn(0)

    def our_claim(self) -> None:
        raise NotImplementedError

    def their_claim(self) -> Call:
        return self.their_turn(0)[0]

    def shares(self, flops: float) -> dict[str, float]:
        """Of the device's rates, for a training case."""
        return {}

    def facts(self) -> dict[str, Any]:
        return {}


def compare(kind: type[Case], trial: Trial) -> dict[str, Any]:
    compilations = Compilations()
    trial = dataclasses.replace(trial, layers=min(trial.layers, kind.most_layers or trial.layers))
    with baseline(trial, kind.baseline_model, kind.content) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        case = kind(trial)
        _prepare(case, theirs)
        compiling = {"compile_seconds": round(compilations.seconds(), 1), "cache_hits": compilations.cache_hits}
        if trial.compile_only:
            return compiling | _their_compiling(theirs) | {"layers": trial.layers, "torch": theirs.version} | machine()
        if trial.gate:
            _wait_at(trial.gate)
        rounds = Rounds(case, theirs, compilations).run()
        their_ceiling = {"baseline_ceiling_gflops": rounded(theirs.run(Call("ceiling", ()))["result"] / 1e9)}
    if trial.compiled:
        compiling |= _their_compiling(theirs)
    peaks = {"peak_gb": rounded(peak_bytes() / 1e9), "baseline_peak_gb": rounded(theirs.latest["peak_bytes"] / 1e9)}
    asked = {"layers": trial.layers, "torch": theirs.version, "overrides": dict(trial.overrides)}
    asked["base_size"] = trial.layers == (kind.most_layers or 12)
    return summarised(rounds) | {"unit": case.unit} | case.facts() | their_ceiling | peaks | compiling | asked


def _their_compiling(theirs: Baseline) -> dict[str, Any]:
    seconds, hits = theirs.latest["compile_seconds"], theirs.latest["cache_hits"]
    return {"baseline_compile_seconds": round(seconds, 1), "baseline_cache_hits": hits}


def _prepare(case: Case, theirs: Baseline) -> None:
    """Compile both sides: at once, unless compiling is what is timed.

    On a GPU the baseline warms up on all its real batches. Its kernels are tuned to the first sizes that they see, and
    a later size may need another graph.
    """
    if accelerated():
        calls = [call for number in range(case.trial.rounds) for call in case.their_turn(number)]
    else:
        calls = case.their_warm_up()

    def warm_up() -> None:
        for call in calls:
            theirs.run(call, case.trial.compiled)
        if case.trial.compiled and case.memory != "claimed":
            theirs.run(calls[0])
        theirs.release()

    pool = ThreadPoolExecutor(1)
    warming = pool.submit(warm_up)
    pool.shutdown(wait=False)  # A failure of ours must not wait for the baseline.
    if case.trial.compile_only:
        warming.result()
    case.prepare()
    warming.result()


def _wait_at(gate: Path) -> None:
    gate.touch()
    while gate.exists():
        time.sleep(0.05)


class Rounds:
    """The side that ends a round begins the next. That cancels a drift in the machine's speed, and saves claims."""

    def __init__(self, case: Case, theirs: Baseline, compilations: Compilations) -> None:
        self._case, self._theirs, self._compilations = case, theirs, compilations
        self._memory = "kept" if accelerated() else case.memory
        self._modes = [False, True] if case.trial.compiled else [False]

    def run(self) -> list[dict[str, float]]:
        rounds = []
        for number in range(self._case.trial.rounds):
            if number % 2 == 0:
                ours = self._our_turn(number, takes_over=number == 0)
                theirs = self._their_turn(number, takes_over=True)
            else:
                theirs = self._their_turn(number, takes_over=False)
                ours = self._our_turn(number, takes_over=True)
            rounds.append(ours | _against(ours["per_second"], theirs))
            rates = ", ".join(
                f"{1 / theirs[mode, '']:,.4g} {('eager', 'compiled')[mode]}" for mode in sorted(self._modes)
            )
            log.info(f"round {number + 1}: {ours['per_second']:,.4g} {self._case.unit}/s against {rates}")
        return rounds

    def _our_turn(self, number: int, takes_over: bool) -> dict[str, float]:
        if takes_over and self._memory == "claimed":
            self._theirs.release()
            self._case.our_claim()
        settling = self._memory != "returned"  # Where memory is returned, every turn of both sides pays for its pages.
        for attempt in range(3):
            programs, resident = self._compilations.programs, resident_bytes()
            turn = self._case.our_turn(number)
            if self._memory == "returned":
                release_memory()
            if programs != self._compilations.programs:
                log.info("We compiled during our turn, which is timed again.")
            elif settling and not attempt and (grown := resident_bytes() - resident) > _SETTLED_BYTES:
                log.info(f"Our heap grew by {grown / 1e9:.1f} GB, as it does only early in a run. It is timed again.")
            else:
                return {"per_second": 1 / turn.seconds} | self._case.shares(turn.flops)
        raise RuntimeError("We compiled in each of three turns.")

    def _their_turn(self, number: int, takes_over: bool) -> dict[tuple[bool, str], float]:
        """Seconds for a unit, by whether it was compiled, and by variant."""
        if takes_over and self._memory != "kept":
            release_memory()
        if takes_over and self._memory == "claimed":
            self._theirs.run(self._case.their_claim())  # Eager needs the more memory, so its step serves both.
        seconds: dict[tuple[bool, str], float] = collections.defaultdict(float)
        for call in self._case.their_turn(number):
            for compiled in self._modes:
                seconds[compiled, call.variant] += call.weight * self._theirs.seconds(call, compiled)
                if self._memory == "returned":
                    self._theirs.release()
            self._modes.reverse()  # The second to run on a batch finds the allocator ready for its sizes.
        return seconds


def _against(per_second: float, theirs: dict[tuple[bool, str], float]) -> dict[str, float]:
    figures = {}
    for (compiled, variant), seconds in sorted(theirs.items()):
        ratio, side = ("compiled_ratio", "compiled") if compiled else ("ratio", "baseline")
        figures[f"{ratio}_to_{variant}_baseline" if variant else ratio] = seconds * per_second
        figures[f"{variant}_{side}_per_second".lstrip("_")] = 1 / seconds
    return figures
