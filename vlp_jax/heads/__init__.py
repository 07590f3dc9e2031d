"""A user's own head on a pretrained model. Each system declares a `Trunk`, and nothing here names a system."""
