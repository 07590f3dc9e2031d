"""Chooses the attention that training runs. A fused kernel must first agree with XLA's, on this very device."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.typing import DTypeLike

from vlp_jax.console import log
from vlp_jax.nn.attention import Attend
from vlp_jax.nn.plain import plain_attention
from vlp_jax.train.distributed import hosts
from vlp_jax.train.settings import Settings


def chosen_attention(settings: Settings) -> Attend:
    """Each kind of head that the model turns out to have is checked once, while the first step is traced."""
    if settings.attention == "xla":
        return plain_attention
    kernel = functools.cache(_checked_kernel)

    def attend(query_BHQE: jax.Array, key_BHKE: Any, value_BHKE: Any, visible_BQK: Any, rate: float, key: Any) -> Any:
        with ThreadPoolExecutor(1) as untraced:  # In this thread, the check would become a part of the step.
            chosen = untraced.submit(kernel, query_BHQE.dtype, query_BHQE.shape[-1], rate).result()
        return chosen(query_BHQE, key_BHKE, value_BHKE, visible_BQK, rate, key)

    return attend


def fused_fault(dtype: DTypeLike, head_width: int = 64, rates: tuple[float, ...] = (0.0, 0.1)) -> str | None:
    from vlp_jax.nn.fused import self_check  # Importing Pallas is slow.

    return self_check(plain_attention, dtype, head_width, rates)


def _checked_kernel(dtype: DTypeLike, head_width: int, rate: float) -> Attend:
    from vlp_jax.nn.fused import fused_attention

    heads = f"heads of width {head_width} at dropout {rate:g}"
    # Every process must compile the same program.
    if fault := next(filter(None, hosts.gathered(fused_fault(dtype, head_width, (rate,)))), None):
        log.warning(f"config.attention=fused failed its check, so {heads} use XLA's attention: {fault}")
        return plain_attention
    log.info(f"The fused attention agrees with XLA's on this device, for {heads}.")
    return fused_attention
