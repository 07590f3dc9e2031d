"""The DETR object detector."""
