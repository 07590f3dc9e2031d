"""The LMDB stores of UNITER and LightningDOT, read in place. docs/original-data.md describes them.

A *text store* holds tokenised captions, and an *image store* the regions of images. `finding.py` works out which
stores make each split, and `pairs.py` presents a split to training.
"""
