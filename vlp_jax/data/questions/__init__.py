"""Questions with answers, and texts with labels, about one or two pictures."""
