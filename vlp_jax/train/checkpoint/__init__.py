"""Checkpoints: how they are stored and verified, which is the best, and what a resumed run must share with one."""
