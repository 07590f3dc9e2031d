"""Backbones that recipes share."""
