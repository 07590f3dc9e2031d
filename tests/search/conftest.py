from tests.prepare.conftest import picture, tiny_detr

__all__ = ["picture", "tiny_detr"]
