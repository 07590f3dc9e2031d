"""Video clips with captions."""
