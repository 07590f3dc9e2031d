"""Lets PyTorch's matrix products use all of an AMD CPU.

MKL keeps its AVX-512 kernels for Intel's CPUs, and is then less than half as fast. A ratio won that way would be MKL's.
"""

import os
import shutil
import subprocess
from pathlib import Path

from vlp_jax.console import log

_ANSWER = b"int mkl_serv_intel_cpu_true(void) { return 1; }"


def unhindered(scratch: Path) -> dict[str, str]:
    """The variables for a baseline's process. With VLP_STOCK_MKL set, PyTorch runs as it is installed."""
    info, library = Path("/proc/cpuinfo"), scratch / "any_vendor.so"
    cpu = info.read_text() if info.exists() else ""
    if "AuthenticAMD" not in cpu or "avx512f" not in cpu or os.environ.get("VLP_STOCK_MKL"):
        return dict(os.environ)
    if not shutil.which("cc"):
        log.warning("Without a C compiler, PyTorch's matrix products stay slow on this CPU, which flatters our ratio.")
        return dict(os.environ)
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=_ANSWER, check=True)
    return os.environ | {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
