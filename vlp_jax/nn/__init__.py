"""The layers and losses that every model is built from.

An array's name ends in its shape: B rows of a pack, L slots in a row, T = B·L tokens, M positions that are scored,
D width, H heads, E width of a head, Q queries and K keys in a row.
"""
