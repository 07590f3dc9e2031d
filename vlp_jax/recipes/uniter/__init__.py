"""UNITER: pre-training and retrieval with a cross-encoder."""
