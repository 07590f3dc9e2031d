"""From stored examples to fixed-shape packs. Plain NumPy, because it runs in worker processes.

The limits here, on one example, are those that several readers share. docs/data.md lists all limits.
"""

MAX_REGIONS = 1000
MAX_FRAMES = 256
MAX_RECORD_BYTES = 256 * 2**20  # of one image, clip or caption, unpacked
OVERSIZED = f"over the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
