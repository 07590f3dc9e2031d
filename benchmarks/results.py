"""From the figures of each round to a benchmark's result."""

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.memory import peak_resident_bytes


def summarised(rounds: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    columns = {key: [one[key] for one in rounds] for key in rounds[0]}
    medians = {key: rounded(statistics.median(column)) for key, column in columns.items()}
    ratios = (key for key in ("ratio", "compiled_ratio") if key in columns)
    spreads = {f"{key}_spread": [rounded(min(columns[key])), rounded(max(columns[key]))] for key in ratios}
    return medians | spreads | {"rounds": len(rounds)} | machine()


def rounded(figure: float) -> float:
    return float(f"{figure:.4g}")


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": named[1] if named else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "jax": jax.__version__,
    }


def peak_bytes() -> int:
    """On the accelerator if there is one, and otherwise of the whole process."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_resident_bytes()
