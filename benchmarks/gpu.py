"""Checks and benchmarks the GPU path within a budget of time, with no network. docs/gpu.md describes it."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import run
from benchmarks.failures import failure
from benchmarks.gpu_report import NOT_RUN, PRETRAIN_RUNS, Report
from benchmarks.schedule import Job, Schedule
from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.errors import UserError

_ROOT = Path(__file__).absolute().parent.parent
_BUDGET_SECONDS, _REPORT_SECONDS, _LONGEST_TURN_SECONDS = 540, 15, 150

# Jobs run side by side while their slots last. A check takes one, and a slot stands for about 5 GB of an H100's memory.
_SLOTS, _REHEARSAL_SLOTS = 16, 2
_CASE_SLOTS = {"pretrain": 5, "uniter_pretrain": 5, "mabsa_pretrain": 4, "clip": 7, "oscar_scst": 7}
_SMALL_CASE_SLOTS = 3

_PRETRAIN, _UNFUSED, _EAGER = PRETRAIN_RUNS
_REHEARSED = {_PRETRAIN: ["--config.packs_per_step=2", "--config.examples_per_pack=8"], "mabsa_decode": []}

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
_KERNEL_TEST = "tests/nn/test_fused.py::test_the_kernels_agree_with_xla_on_this_device"
_DEMO_STEPS = 30


def main(argv: list[str] | None = None) -> int:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: runs/gpu-check, or runs/gpu-rehearsal")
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
    args.out = args.out or Path("runs/gpu-rehearsal" if args.rehearse else "runs/gpu-check")
    for number in (signal.SIGTERM, signal.SIGHUP):  # The jobs have process groups of their own, and must be ended.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    deadline = began + args.budget - _REPORT_SECONDS
    passed: list[bool] = []
    return console.run_command(lambda: passed.append(_check(args, deadline))) or int(not passed[0])


def _check(args: argparse.Namespace, deadline: float) -> bool:
    """Run the parts that were asked for. Return whether all checks passed, no case failed, and one was measured."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        variables = _variables(args, scratch)
        checks, cases = _checks(scratch, variables), _cases(args, scratch, variables)
        jobs = _chosen([cases[0], *checks, *cases[1:]], args)  # The most valuable come first.
        _require_ready(args, variables, with_baseline=any(job.gate for job in jobs))

        report = Report(args.out, [job.name for job in checks], [job.name for job in cases])
        if args.only:
            report.keep_earlier(repeated=[*args.only, _EAGER] if _PRETRAIN in args.only else args.only)
        report.write(jobs)
        try:
            _run(jobs, report, args, deadline)
        finally:
            for job in jobs:
                _record(job, report)
            report.write(jobs)
    log.info(f"\n{report.text()}\nThe report and the logs are in {args.out}.")

    verdicts = [report.verdicts[job.name] for job in jobs if not job.gate]
    faults = [report.results[job.name].get("error", "") for job in jobs if job.gate]
    failed = any(fault.startswith("failed") for fault in faults) or (bool(faults) and all(faults))
    return not failed and all(verdict == "passed" for verdict in verdicts)


def _run(jobs: list[Job], report: Report, args: argparse.Namespace, deadline: float) -> None:
    """Run the jobs, and write the report after each. If `pretrain`'s baseline dies, `jobs` gains a second try."""

    def on_end(job: Job) -> None:
        outcome = _record(job, report)
        log.info(f"        {job.name}: {outcome}")
        if job.name == _PRETRAIN and not args.no_compile and any("The baseline ended" in line for line in job.lines()):
            # A fault of torch.compile must not cost the other two targets. Our side finds its programs in the cache.
            command, output = [*job.command, "--no-compile"], job.output.with_stem(_EAGER)
            jobs.append(Job(_EAGER, command, output, job.variables, job.gate, job.slots))
            schedule.put_first(jobs[-1])
        report.write(jobs)

    slots, turn = (_REHEARSAL_SLOTS, args.budget) if args.rehearse else (_SLOTS, _LONGEST_TURN_SECONDS)
    schedule = Schedule(jobs, slots, turn, on_end)
    schedule.run(deadline)


def _variables(args: argparse.Namespace, scratch: Path) -> dict[str, str]:
    """Return the variables of every job. They find this checkout without its being installed."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",  # A crash in a kernel's library then names our line.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plugins are nothing that our tests need.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
        "VLP_JAX_CACHE": str(scratch / "cache"),
    }
    if args.rehearse:
        return variables | {"JAX_PLATFORMS": "cpu"}
    return variables | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def _chosen(jobs: list[Job], args: argparse.Namespace) -> list[Job]:
    names = [job.name for job in jobs]
    if unknown := set(args.only or ()) - set(names):
        raise UserError(f"--only {min(unknown)} is not one of {', '.join(names)}.")
    if args.only:
        return [job for job in jobs if job.name in args.only]
    return [job for job in jobs if not args.rehearse or not job.gate or job.name in _REHEARSED]


def _require_ready(args: argparse.Namespace, variables: Mapping[str, str], with_baseline: bool) -> None:
    """Refuse a machine that lacks a package or a GPU. Other processes look, so that this one takes no GPU memory."""
    ours = "import jax, pytest, tensorboardX, vlp_jax.train.trainer"
    theirs = "import importlib.metadata, torch; importlib.metadata.version('transformers')"
    if not args.rehearse:
        ours += "; assert jax.default_backend() == 'gpu', 'JAX finds no GPU'"
        theirs += "; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
    probes = [(sys.executable, ours, "Run `make setup CUDA=1`, or see in docs/gpu.md what the check needs")]
    if with_baseline:
        probes.append((args.torch_python, theirs, "Run `make baselines`, or give --torch-python"))

    def probe(python: str, code: str, remedy: str) -> None:
        ended = subprocess.run([python, "-c", code], capture_output=True, text=True, env={**os.environ, **variables})
        if ended.returncode:
            fault = failure(ended.returncode, ended.stderr.splitlines())
            raise UserError(f"A trial of {python} {fault.rstrip('.')}. {remedy}. --rehearse needs no GPU.")

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda arguments: probe(*arguments), probes))


def _checks(scratch: Path, variables: Mapping[str, str]) -> list[Job]:
    commands, pytest = {}, ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    for system, tests in _PARITY.items():
        commands[f"parity_{system}"] = [*pytest, *(f"{_ROOT}/tests/parity/test_{system}.py::{test}" for test in tests)]
    commands["fused_attention"] = [*pytest, f"{_ROOT}/{_KERNEL_TEST}"]
    for precision in ("bfloat16", "float16"):
        settings = {"precision": precision, "steps": _DEMO_STEPS, "log_every": 10, "eval_every": 0, "data.workers": 0}
        settings["optimizer.warmup_steps"] = 5
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        name = f"train_{precision}"
        commands[name] = ["-m", "vlp_jax.main", "--config=oscar_caption", f"--workdir={scratch / name}", *flags]
    variables = {**variables, **run.empty_caches(scratch / "checks"), "VLP_TEST_DEVICE": "default"}
    return [Job(name, [sys.executable, *own], scratch / f"{name}.log", variables) for name, own in commands.items()]


def _cases(args: argparse.Namespace, scratch: Path, variables: Mapping[str, str]) -> list[Job]:
    jobs = []
    for name in dict.fromkeys((_PRETRAIN, "uniter_pretrain", "clip", *run.MAIN_CASES, _UNFUSED)):
        case, flags = (_PRETRAIN, ["--config.attention=xla"]) if name == _UNFUSED else (name, [])
        if args.rehearse:
            flags += _REHEARSED.get(case, [])
        gate = scratch / f"{name}.gate"
        command = run.command(case, args, f"--gate={gate}", *flags)
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "4")}
        own_variables = {**variables, **run.empty_caches(scratch / name), **threads}
        slots = _CASE_SLOTS.get(case, _SMALL_CASE_SLOTS)
        jobs.append(Job(name, command, scratch / f"{name}.log", own_variables, gate, slots, urgent=name == _PRETRAIN))
    return jobs


def _record(job: Job, report: Report) -> str:
    """Put what became of a job into the report, and return it in a few words."""
    if job.gate:
        report.results[job.name] = case_result(job)
        return report.results[job.name].get("error", "measured")
    report.verdicts[job.name] = _verdict(job)
    return report.verdicts[job.name]


def _unfinished(job: Job) -> str:
    if not job.output.exists():
        return NOT_RUN
    return f"cut off; its last line was: {''.join(job.lines()[-1:])[:200] or 'none'}"


def _fallback(job: Job) -> str | None:
    """Return a job's failure if its training refused a fused kernel, and went on with XLA's attention."""
    return next((f"failed: {line[:400]}" for line in job.lines() if "failed its check" in line), None)


def _verdict(job: Job) -> str:
    if job.status is None:
        return _unfinished(job)
    if job.status:
        return failure(job.status, job.lines())
    if fault := _fallback(job):
        return fault
    if job.name.startswith("train_"):
        metrics = job.output.parent / job.name / "metrics.jsonl"
        events = map(json.loads, metrics.read_text().splitlines())
        losses = [event["train/loss"] for event in events if "train/loss" in event]
        if len(losses) < 2 or not losses[-1] < losses[0]:
            return f"failed: the loss did not fall: {losses}"
    return "passed"


def case_result(job: Job) -> dict[str, Any]:
    if job.status is None:
        return {"case": job.name, "error": _unfinished(job)}
    result = run.result_of(job.name, job.status, job.lines())
    if "error" not in result and (fault := _fallback(job)):
        return {"case": job.name, "error": fault}
    return result | {"paused_seconds": round(job.paused_seconds)}


if __name__ == "__main__":
    sys.exit(main())
