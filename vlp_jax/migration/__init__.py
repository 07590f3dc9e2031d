"""From an original's options to a config file. `systems/` has the tables, and the rest names no recipe."""
