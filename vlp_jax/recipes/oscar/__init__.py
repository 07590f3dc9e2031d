"""Oscar and VinVL: one BERT reads a caption, the tags of detected objects, and their regions."""
