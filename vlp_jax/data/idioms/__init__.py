"""Idioms with their emotion and sentiment, and the passages that use them. docs/idioms.md lists the formats."""
