"""Chooses the attention that training runs. A fused kernel must first agree with XLA's, on this very device."""

from jax.typing import DTypeLike

from vlp_jax.console import log
from vlp_jax.nn.attention import Attend
from vlp_jax.nn.plain import plain_attention
from vlp_jax.train import hosts
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.settings import Settings


def chosen_attention(settings: Settings) -> Attend:
    if settings.attention == "xla":
        return plain_attention
    from vlp_jax.nn.fused import fused_attention  # Importing Pallas is slow.

    # Every process must compile the same program.
    if fault := next(filter(None, hosts.gathered(fused_fault(activation_dtype(settings.precision)))), None):
        log.warning(f"Training with XLA's attention, since config.attention=fused failed its check: {fault}")
        return plain_attention
    log.info("The fused attention agrees with XLA's on this device.")
    return fused_attention


def fused_fault(dtype: DTypeLike) -> str | None:
    from vlp_jax.nn.fused import self_check

    return self_check(plain_attention, dtype)
