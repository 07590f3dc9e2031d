"""What the recipes share that pick an answer or a class for a text about pictures.

A class label counts as an answer, and a text that has one as a question. `recipe.py` is the place to start reading.
"""
