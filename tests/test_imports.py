"""The libraries that read one format are imported only when it is read, so a machine without them can still train."""

import subprocess
import sys

from PIL import Image

READERS = (
    *("lmdb", "lz4", "isal", "pybase64"),  # the originals' stores
    *("pi_heif", "av"),  # pictures and videos
    *("openpyxl", "webvtt", "chardetng_py", "tensorflow_datasets"),  # annotations
    *("ftfy", "wcwidth", "nltk"),  # texts
    *("faiss", "matplotlib", "wandb", "torch", "transformers"),  # extras
)

PROGRAM = f"""
import importlib, pathlib, pkgutil, sys

sys.modules.update(dict.fromkeys({READERS}))  # Importing one of these now raises an error.

import benchmarks.gpu, benchmarks.run, vlp_jax
from vlp_jax.prepare.images import read_image

names = [module.name for module in pkgutil.walk_packages(vlp_jax.__path__, "vlp_jax.")]
names += [f"benchmarks.{{module}}" for module, _ in benchmarks.run.AGAINST_PYTORCH.values()]
for name in names:
    if not name.endswith("__main__"):
        importlib.import_module(name)
print(*(read_image(pathlib.Path(path), None).width for path in sys.argv[1:]))
"""


def test_every_module_imports_and_usual_pictures_open_without_the_optional_readers(tmp_path):
    pictures = [tmp_path / "picture.jpg", tmp_path / "picture.png"]
    for path in pictures:
        Image.new("RGB", (3, 2)).save(path)
    finished = subprocess.run([sys.executable, "-c", PROGRAM, *pictures], capture_output=True, text=True)
    assert finished.stdout.split() == ["3", "3"], finished.stderr
