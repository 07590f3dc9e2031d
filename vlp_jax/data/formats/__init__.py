"""The readers of users' files. docs/data.md lists the formats.

A file becomes text (decoding.py), text becomes records (formats.py, with tables.py, json_text.py and layouts.py), and
each kind of data reads the records' fields by their roles (fields.py) under the same rules (source.py).
"""
