"""CLIP4MC and MineCLIP: CLIP, fine-tuned on video clips and their transcripts."""
