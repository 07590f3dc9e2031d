"""CLIP and SigLIP: search and zero-shot classification without training, and fine-tuning on captioned pictures."""
