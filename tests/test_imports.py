"""What is imported when. A machine without a format's library can still train, and a search starts quickly."""

import subprocess
import sys

from PIL import Image

import vlp_jax
from tests.made_up_clip import write_siglip

READERS = (
    *("lmdb", "lz4", "isal", "pybase64"),  # the originals' stores
    *("pi_heif", "av"),  # pictures and videos
    *("openpyxl", "webvtt", "chardetng_py", "tensorflow_datasets"),  # annotations
    *("ftfy", "wcwidth", "nltk"),  # texts
    *("pyarrow", "datasets", "onnxruntime"),  # published data, and exports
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


def test_a_search_imports_only_its_own_system(picture, tmp_path):
    (tmp_path / "photos").mkdir()
    picture(0).save(tmp_path / "photos" / "dog.png")
    vlp_jax.load(write_siglip(tmp_path / "model")).index(tmp_path / "photos", tmp_path / "index")
    program = "import sys; from vlp_jax import cli; cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, "search", tmp_path / "index", "a dog"]
    hit, modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert hit.endswith("dog.png")
    assert {name.split(".")[2] for name in modules.split() if name.startswith("vlp_jax.recipes.")} == {"clip"}
    assert not {"optax", "orbax", "grain"} & set(modules.split())
