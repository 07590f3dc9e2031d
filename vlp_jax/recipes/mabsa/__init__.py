"""VLP-MABSA: a BART that reads an image's regions and a post, and points at aspects."""
