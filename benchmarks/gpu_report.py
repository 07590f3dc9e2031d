"""The folder that `benchmarks.gpu` writes: a report, its figures as JSON, and one archive of all logs."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.schedule import Job
from benchmarks.table import Result, figure, machines, markdown, speed_table
from vlp_jax import files

NOT_RUN = "not run"
PRETRAIN_RUNS = ("pretrain", "pretrain_xla", "pretrain_eager")

_TARGETS = {  # of `pretrain`, on an H100 in bfloat16
    "ratio": ("Times as fast as eager PyTorch", 3.0),
    "compiled_ratio": ("Times as fast as `torch.compile`", 1.3),
    "utilisation": ("Utilisation on real tokens", 0.45),
}


class Report:
    """The outcome of each check, the result of each case, and their logs."""

    def __init__(self, folder: Path, checks: Sequence[str], cases: Sequence[str]) -> None:
        self._folder = folder
        self.verdicts = dict.fromkeys(checks, NOT_RUN)
        self.results: dict[str, Result] = {name: {"case": name, "error": NOT_RUN} for name in cases}
        self._logs: dict[str, bytes] = {}

    def keep_earlier(self, repeated: Sequence[str]) -> None:
        """Take over what the folder holds of all parts but those that are `repeated`."""
        for path, parts in (("checks.json", self.verdicts), ("results.json", self.results)):
            if (self._folder / path).exists():
                earlier = files.read_json_object(self._folder / path)
                parts.update({name: part for name, part in earlier.items() if name not in repeated})
        if (self._folder / "logs.zip").exists():
            with zipfile.ZipFile(self._folder / "logs.zip") as archive:
                names = [name for name in archive.namelist() if Path(name).stem not in repeated]
                self._logs = {name: archive.read(name) for name in names}

    def write(self, jobs: Sequence[Job]) -> None:
        """Replace each file whole, with the logs of `jobs` as far as they have come."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._logs |= {f"{job.name}.log": job.output.read_bytes() for job in jobs if job.output.exists()}
        unfinished = self._folder / "logs.zip.part"
        with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in self._logs.items():
                archive.writestr(name, content)
        unfinished.replace(self._folder / "logs.zip")
        files.write_json(self._folder / "results.json", self.results)
        files.write_json(self._folder / "checks.json", self.verdicts)
        files.write_text(self._folder / "report.md", self.text())

    def text(self) -> str:
        parts = (
            "## Targets for `pretrain` on an H100",
            markdown(("Figure", "Target", "Measured", "Outcome"), targets(self.results)),
            _conditions(self.results),
            "## Checks",
            markdown(("Check", "Outcome"), ((f"`{name}`", verdict) for name, verdict in self.verdicts.items())),
            "## Cases",
            speed_table(self.results),
            f"Measured on: {machines(self.results.values()) or 'nothing'}. "
            "A case's compiling includes its `paused_seconds`. Each part's output is in logs.zip.",
        )
        return "\n\n".join(parts) + "\n"


def targets(results: Mapping[str, Result]) -> list[tuple[str, str, str, str]]:
    """Return a row for each target. All are judged on our quickest run, and only at base size on an H100."""
    best = results.get(_quickest(results), {})
    judged = "H100" in best.get("device", "") and best["layers"] == 12
    rows = []
    for key, (meaning, least) in _TARGETS.items():
        if key not in best:
            outcome = NOT_RUN
        elif not judged:
            outcome = "not judged"
        else:
            outcome = "met" if best[key] >= least else "missed"
        form = ".1%" if key == "utilisation" else ".2f"
        rows.append((meaning, format(least, form), format(best[key], form) if key in best else "", outcome))
    return rows


def _quickest(results: Mapping[str, Result]) -> str:
    measured = [name for name in PRETRAIN_RUNS if "per_second" in results.get(name, {})]
    return max(measured, key=lambda name: results[name]["per_second"], default="")


def _conditions(results: Mapping[str, Result]) -> str:
    name = _quickest(results)
    if not name:
        return "`pretrain` has not been measured."
    best = results[name]
    ours, theirs = (figure(best[key] / 1000) for key in ("ceiling_gflops", "baseline_ceiling_gflops"))
    return (
        f"The figures are those of `{name}` on {machines([best])}, with {best['packs_per_step']} packs to an update. "
        f"A large product of random matrices ran at {ours} TFLOP/s in JAX {best['jax']}, "
        f"and at {theirs} in PyTorch {best['torch']}."
    )
