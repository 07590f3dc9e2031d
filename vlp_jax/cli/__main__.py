import sys

from vlp_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
