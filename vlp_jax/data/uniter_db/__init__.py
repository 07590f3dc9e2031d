"""The LMDB stores of UNITER and LightningDOT, read in place. docs/original-data.md describes them."""
