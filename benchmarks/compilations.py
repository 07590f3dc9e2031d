"""What JAX has compiled in this process."""

from typing import Any

import jax

_BACKEND = "/jax/core/compile/backend_compile_duration"
_STAGES = ("/jax/core/compile/jaxpr_trace_duration", "/jax/core/compile/jaxpr_to_mlir_module_duration", _BACKEND)


class Compilations:
    """Counts from its creation on."""

    def __init__(self) -> None:
        self.programs = self.cache_hits = 0
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._on_span)
        jax.monitoring.register_event_listener(self._on_event)

    def seconds(self) -> float:
        """Of tracing, lowering and compiling. Traces nest and threads overlap, so each moment counts once."""
        total = reached = 0.0
        for start, end in sorted(self._spans):
            total, reached = total + max(0, end - max(start, reached)), max(end, reached)
        return total

    def _on_span(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event in _STAGES:
            self._spans.append((start_time, end_time))
        self.programs += event == _BACKEND

    def _on_event(self, event: str, **_: Any) -> None:
        self.cache_hits += event == "/jax/compilation_cache/cache_hits"
