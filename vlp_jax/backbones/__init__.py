"""The networks that systems share, each in a folder with its key table."""
