"""Greedy decoding, sampling and beam search over a key/value cache, for any model that gives a `Decoder`.

A *lane* is one of the sequences that are grown side by side for an input: a beam, or a sample.
Shapes: N inputs, K lanes of each, G positions, V vocabulary.
"""
