"""Trained models in use: the predictor contract, batching, and the index."""
