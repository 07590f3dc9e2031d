"""Turns PyTorch weights into a model folder; the same as `vlp-jax convert`."""

import sys

from vlp_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
