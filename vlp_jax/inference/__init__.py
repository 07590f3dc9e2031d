"""Trained models in use: the predictor contract, how inputs reach a model, and the index. It knows no system."""
