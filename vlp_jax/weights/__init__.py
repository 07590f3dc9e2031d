"""Reading PyTorch weights, and the model folders they become."""
