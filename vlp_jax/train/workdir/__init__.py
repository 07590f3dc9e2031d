"""A run's folder: which files it holds, who may use it, and its logs and scores."""
