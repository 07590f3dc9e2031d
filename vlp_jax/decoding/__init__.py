"""Greedy decoding, sampling and beam search over a key/value cache, for any model that gives a `Decoder`.

Shapes: N inputs, K lanes of each (its beams or samples), G positions, V vocabulary.
"""
