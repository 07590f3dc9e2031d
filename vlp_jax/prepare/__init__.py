"""From a user's photos and captions to a data set."""
