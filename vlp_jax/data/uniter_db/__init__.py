"""The LMDB stores of UNITER and LightningDOT, read in place. docs/original-data.md describes them.

A *text store* holds tokenised captions, and an *image store* the regions of images. `finding.py` works out which
stores make each split, and `pairs.py` presents a split to training. `targets.py` reads the answers in the stores of
VQA, SNLI-VE and NLVR2.

These faults are looked for before training, each in the place that follows it:

- A missing or damaged side file (`id2len.json`, `txt2img.json`, `img2txts.json`, `meta.json` or the nbb file): Every
  entry that is used.
- A truncated `data.mdb`: Its size against its header.
- A missing caption or image: Every key of the split.
- Stores of different tokenisers: `bert`, `toker` or `tokenizer` in `meta.json`.
- A run with another tokeniser: The special ids, `v_range`, and 16 captions of each store.
- Different feature widths or numbers of classes: An image of each store, and 16 of each split.

The cached names and lengths are made again when a file changes or moves. For a resumed run, a change to the side files,
the numbers of regions or a sample of the records counts as other data.
"""
