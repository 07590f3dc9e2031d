"""Model FLOP utilisation: the arithmetic of a step's real tokens, over the most that the devices can do."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# The makers' dense TFLOP/s in 16 bits, and in float32, for which XLA uses TF32 or bfloat16 where a device has them.
# The first entry whose words are all in a device's name counts.
_PEAKS = {
    "H100 PCIe": (756, 378),
    "H100 NVL": (835, 417),
    "H100": (989, 494),
    "H200 NVL": (835, 417),
    "H200": (989, 494),
    "A100": (312, 156),
    "L40S": (362, 183),
    "L4": (121, 60),
    "TPU v4": (275, 275),
    "TPU v5 lite": (197, 197),
    "TPU v6 lite": (918, 918),
}


def peak_flops(device: jax.Device, dtype: DTypeLike) -> float | None:
    words = set(device.device_kind.replace("-", " ").split())
    peaks = next((peaks for name, peaks in _PEAKS.items() if words.issuperset(name.split())), None)
    return peaks and peaks[jnp.dtype(dtype) == jnp.float32] * 1e12
