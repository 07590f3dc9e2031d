"""Oscar's data files, read in place. docs/original-data.md describes them.

`layouts.py` tells which layout `data.path` names, and reads those of captioning and retrieval. `questions.py` reads
those of VQA and GQA, and `pretraining.py` the corpus of pre-training. Each joins the contents of a split's files, which
`features.py` and `tables.py` read. `pairs.py` indexes a split, with `columns.py`, and presents it to training.

Images are in the order of the label TSV, of `SPLIT_captions.pt`, or in 2020 of the features. For questions they are in
the order of their first question, and for pre-training in that of their names.

A cut-off TSV, float64 values and splits of different widths are found when the data is opened. A row of another width,
keys or row counts that differ between files, damaged labels and a missing image are found when the split is first used.
So are bad base64, NaN and infinity in 16 images, and in the others when they are read.
"""
