"""The tokenisers: BERT's WordPiece, any tokenizer.json, SigLIP's, and the byte-level BPE of BART and of CLIP.

Each class can `read` itself from among a model's files, and `save` itself there. For the error when there is nothing
to read, `FILES` names the files that it looked for, and `SOURCES` what a user may give instead.
"""
