"""Oscar's captioning and retrieval files, read in place. docs/original-data.md describes them.

`layouts.py` finds the files of each split and joins their contents, which `features.py` and `tables.py` read.
`pairs.py` presents a split to training.
"""
