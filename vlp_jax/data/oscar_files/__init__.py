"""Oscar's captioning and retrieval files, read in place. docs/original-data.md describes them.

`layouts.py` finds the files of each split and joins their contents, which `features.py` and `tables.py` read.
`pairs.py` presents a split to training.

Images are in the order of the label TSV, of `SPLIT_captions.pt`, or in 2020 of the features. A cut-off TSV, float64
values and splits of different widths are found when the data is opened. A row of another width, keys or row counts that
differ between files, damaged labels and a missing image are found when the split is first used. So are bad base64, NaN
and infinity in 16 images, and in the others when they are read.
"""
