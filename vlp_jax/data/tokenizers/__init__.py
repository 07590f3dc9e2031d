"""The tokenisers: BERT's WordPiece, and the byte-level BPE of BART and of CLIP."""
