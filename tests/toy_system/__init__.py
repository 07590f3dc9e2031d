"""A toy system that tells which colour a caption names first. tests/test_new_system.py lists it in the catalogue.

It lies outside the package, to show that a new system needs only a folder, a config and one line.
"""
