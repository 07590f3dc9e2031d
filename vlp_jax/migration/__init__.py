"""`vlp-jax migrate`: from the training command of an original to a config file. Nothing here knows a system.

`table` has the terms in which a system describes its original's scripts. With such a description, `command` takes the
user's command apart, `reading` finds each option's value, `draft` turns options into settings, and `writing` writes
the config.
"""
