"""The results of cases as a Markdown table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Result = Mapping[str, Any]  # the last line of `benchmarks.run`, or `case` and `error`

_HEADINGS = (
    "Case",
    "`ratio` (range)",
    "`compiled_ratio` (range)",
    "Ours, eager, compiled",
    "`fill`, ours and baseline",
    "`ceiling_share`",
    "`utilisation`",
    "Peak GB, ours and baseline",
    "Compiling s, ours and baseline",
)


def speed_table(results: Mapping[str, Result]) -> str:
    """Without the columns in which no case has a figure."""
    rows = [_row(name, result) for name, result in results.items()]
    kept = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    return markdown([_HEADINGS[column] for column in kept], ([row[column] for column in kept] for row in rows))


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "/") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def machines(results: Iterable[Result]) -> str:
    def name(one: Result) -> str:
        cpu = f"{one['cpu']}, {one['cores']} core{'s' * (one['cores'] > 1)}" if one["device"] == "cpu" else None
        return (cpu or one["device"]) + ("" if one.get("base_size", True) else f", with --layers {one['layers']}")

    return "; ".join(sorted({name(one) for one in results if "device" in one}))


def figure(value: float) -> str:
    """To three significant digits, and never with an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _row(name: str, result: Result) -> list[str]:
    def listed(form: str, *keys: str) -> str:
        return ", ".join(format(result[key], form) if form else figure(result[key]) for key in keys if key in result)

    def ratio(key: str) -> str:
        low, high = result.get(f"{key}_spread", (0, 0))
        return listed("", key) + (f" ({figure(low)} to {figure(high)})" if low != high else "")

    if "error" in result:
        return [f"`{name}`", result["error"], *[""] * (len(_HEADINGS) - 2)]
    rates = listed("", "per_second", "baseline_per_second", "compiled_per_second")
    cached = result.get("cache_hits") or result.get("baseline_cache_hits")
    return [
        f"`{name}`",
        ratio("ratio"),
        ratio("compiled_ratio"),
        rates and f"{rates} {result.get('unit', '')}/s",
        listed(".3f", "fill", "baseline_fill"),
        listed(".2f", "ceiling_share"),
        listed(".0%", "utilisation"),
        listed(".1f", "peak_gb", "baseline_peak_gb"),
        listed(".0f", "compile_seconds", "baseline_compile_seconds") + (" (partly cached)" if cached else ""),
    ]
