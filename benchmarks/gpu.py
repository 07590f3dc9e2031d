"""Checks and benchmarks everything on a GPU, in under nine minutes and with no network."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import run
from benchmarks.schedule import Job, Schedule
from benchmarks.table import Result, figure, machines, markdown, speed_table
from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.errors import UserError

_ROOT = Path(__file__).parent.parent
_BUDGET_SECONDS, _REPORT_SECONDS, _LONGEST_TURN_SECONDS = 540, 15, 90
_SLOTS, _CASE_SLOTS = 16, 3  # A check takes one slot. So five cases at a time share the cores and the device's memory.
_FUSED = "pretrain_fused"
_REHEARSED = ("pretrain", "mabsa_decode")

# Each test converts its golden's PyTorch file, and compares outputs or gradients on the device.
_PARITY = {
    "uniter": (
        "test_the_checkpoint_and_the_key_table_give_back_the_weights",
        "test_itm_and_optimal_transport",
        "test_itm_gradients[itm_ot]",
    ),
    "clip4mc": ("test_clips_own_containers", "test_outputs", "test_gradients[swap]"),
    "mabsa": (
        "test_the_pretrained_file_converts_and_goes_back_exactly",
        "test_new_rows",
        "test_logits_losses_and_gradients[MLM]",
    ),
}
_SELF_CHECK = (
    "import sys; from vlp_jax.train.step import fused_fault; from vlp_jax.precision import activation_dtype; "
    "sys.exit(fused_fault(activation_dtype('auto')))"
)
_TARGETS = {  # of `pretrain`, on an H100 in bfloat16
    "ratio": ("times eager PyTorch", 3.0),
    "compiled_ratio": ("times torch.compile", 1.3),
    "utilisation": ("utilisation on real tokens", 0.45),
}
_DEMO_STEPS = 30


def main(argv: list[str] | None = None) -> int:
    deadline = time.monotonic() - _REPORT_SECONDS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="for the logs, the results and the report"
    )
    parser.add_argument(
        "--budget", metavar="S", type=int, default=_BUDGET_SECONDS, help="seconds (default: %(default)s)"
    )
    parser.add_argument(
        "--only", metavar="NAME", nargs="+", help="of the report's checks and cases; the others keep their results"
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with one layer, one round and few cases")
    run.add_options(parser)
    parser.set_defaults(rounds=2)
    args = parser.parse_args(argv)
    if args.budget <= _REPORT_SECONDS:
        parser.error(f"--budget must be over {_REPORT_SECONDS}")
    if args.rehearse:
        args.layers = args.rounds = 1
    for number in (signal.SIGTERM, signal.SIGHUP):  # The jobs have process groups of their own, and must be ended.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    passed: list[bool] = []
    return console.run_command(lambda: passed.append(_check(args, deadline + args.budget))) or int(not passed[0])


def _check(args: argparse.Namespace, deadline: float) -> bool:
    """Whether all checks passed, no case failed, and one was measured."""
    out = args.out.absolute()
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    if args.rehearse:
        variables["JAX_PLATFORMS"] = "cpu"
    else:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        _require_gpu(args.torch_python, variables)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        variables |= {"TMPDIR": folder, "VLP_JAX_CACHE": str(scratch / "cache")}
        checks, cases = _checks(out, scratch, variables), _cases(args, out, scratch, variables)
        jobs = cases[:2] + checks + cases[2:]  # The targets come first.
        if unknown := set(args.only or ()) - {job.name for job in jobs}:
            raise UserError(f"--only {min(unknown)} is not one of {', '.join(job.name for job in jobs)}.")
        wanted = args.only or [
            job.name for job in (*checks, *cases) if job in checks or not args.rehearse or job.name in _REHEARSED
        ]
        out.mkdir(parents=True, exist_ok=True)
        for job in jobs:
            if job.name in wanted or not args.only:
                job.output.unlink(missing_ok=True)
        slots, turn = (_CASE_SLOTS, args.budget) if args.rehearse else (_SLOTS, _LONGEST_TURN_SECONDS)
        Schedule([job for job in jobs if job.name in wanted], slots, turn).run(deadline)
        verdicts = {job.name: _verdict(job, scratch) for job in checks}
    results = {job.name: case_result(job) for job in cases}
    if args.only:
        results, verdicts = _kept(out / "results.json", results, wanted), _kept(out / "checks.json", verdicts, wanted)
    parts = (
        speed_table(results),
        f"Measured on: {machines(results.values()) or 'nothing'}. A case's compiling includes its `paused_seconds`.",
        markdown(("Check", "Outcome"), verdicts.items()),
        markdown(("Target on an H100", "Outcome", "Measured"), targets(results)),
    )
    report = "\n\n".join(parts) + "\n"
    files.write_text(out / "results.json", json.dumps(results, indent=1) + "\n")
    files.write_json(out / "checks.json", verdicts)
    files.write_text(out / "report.md", report)
    log.info(f"\n{report}")
    faults = [one.get("error", "") for name, one in results.items() if name in wanted]
    failed = any(text.startswith("failed") for text in faults) or (bool(faults) and all(faults))
    return not failed and all(verdicts[name] == "passed" for name in verdicts if name in wanted)


def _kept(path: Path, found: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
    """With what an earlier run found for the names that were not asked for."""
    earlier = files.read_json_object(path) if path.exists() else {}
    return {name: own if name in wanted else earlier.get(name, own) for name, own in found.items()}


def _require_gpu(torch_python: str, variables: Mapping[str, str]) -> None:
    """In other processes, so that this one holds none of the device's memory."""
    probes = {
        "JAX finds no GPU. On a machine with one, run make setup CUDA=1": [
            sys.executable,
            "-c",
            "import jax; assert jax.default_backend() == 'gpu'",
        ],
        f"The PyTorch of {torch_python} finds no GPU. Run `make baselines`, or give --torch-python": [
            torch_python,
            "-c",
            "import torch; assert torch.cuda.is_available()",
        ],
    }
    for fault, command in probes.items():
        if subprocess.run(command, capture_output=True, env={**os.environ, **variables}).returncode:
            raise UserError(f"{fault}. --rehearse runs the same flow on the CPU.")


def _checks(out: Path, scratch: Path, variables: Mapping[str, str]) -> list[Job]:
    commands = {}
    for system, tests in _PARITY.items():
        chosen = [f"{_ROOT}/tests/parity/test_{system}.py::{test}" for test in tests]
        commands[f"parity_{system}"] = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]
    commands["fused_attention"] = ["-c", _SELF_CHECK]
    for precision in ("bfloat16", "float16"):
        settings = {"precision": precision, "steps": _DEMO_STEPS, "log_every": 10, "eval_every": 0, "data.workers": 0}
        settings["optimizer.warmup_steps"] = 5
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        name = f"train_{precision}"
        commands[name] = ["-m", "vlp_jax.main", "--config=oscar_caption", f"--workdir={scratch / name}", *flags]
    variables = {**variables, **run.empty_caches(scratch / "checks"), "VLP_TEST_DEVICE": "default"}
    return [Job(name, [sys.executable, *command], out / f"{name}.log", variables) for name, command in commands.items()]


def _cases(args: argparse.Namespace, out: Path, scratch: Path, variables: Mapping[str, str]) -> list[Job]:
    jobs = []
    for name in dict.fromkeys(("pretrain", _FUSED, *run.MAIN_CASES)):
        case, flags = ("pretrain", ["--config.attention=fused"]) if name == _FUSED else (name, [])
        gate = scratch / f"{name}.gate"
        command = run.command(case, args, f"--gate={gate}", *flags)
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "4")}
        own_variables = {**variables, **run.empty_caches(scratch / name), **threads}
        jobs.append(Job(name, command, out / f"{name}.log", own_variables, gate, _CASE_SLOTS))
    return jobs


def _verdict(job: Job, scratch: Path) -> str:
    if job.status is None:
        return "not run"
    if job.status:
        return f"failed: {''.join(job.lines()[-1:])[:200]}"
    if job.name.startswith("train_"):
        events = map(json.loads, (scratch / job.name / "metrics.jsonl").read_text().splitlines())
        losses = [event["train/loss"] for event in events if "train/loss" in event]
        if len(losses) < 2 or not losses[-1] < losses[0]:
            return f"failed: the loss did not fall: {losses}"
    return "passed"


def case_result(job: Job) -> dict[str, Any]:
    if job.status is None:
        return {"case": job.name, "error": "not run"}
    result = run.result_of(job.name, job.status, job.lines())
    if job.name == _FUSED and "error" not in result and any("failed its check" in line for line in job.lines()):
        return {"case": job.name, "error": "failed: training fell back to XLA's attention"}
    return result | {"paused_seconds": round(job.paused_seconds)}


def targets(results: Mapping[str, Result]) -> list[tuple[str, str, str]]:
    """All three are judged on one run: the quicker of the two kinds of attention, at base size on an H100."""
    runs = {name: results[name] for name in ("pretrain", _FUSED) if "per_second" in results.get(name, {})}
    name = max(runs, key=lambda name: runs[name]["per_second"], default="")
    best, rows = runs.get(name, {}), []
    judged = "H100" in best.get("device", "") and best["layers"] == 12
    for key, (meaning, least) in _TARGETS.items():
        outcome = "not run" if not judged or key not in best else "met" if best[key] >= least else "missed"
        measured = f"{figure(best[key])} by `{name}` on {best['device']}" if key in best else ""
        rows.append((f"{least:g} {meaning}", outcome, measured))
    return rows


if __name__ == "__main__":
    sys.exit(main())
