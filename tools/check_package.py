"""Installs the package as a user would, in a new environment outside the checkout, and runs it there."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_CHECKPOINT = _ROOT / "tests/golden/uniter/checkpoints"
_FEW_STEPS = ("--config.steps=3", "--config.optimizer.warmup_steps=1")


def main() -> None:
    demos = sorted(path.stem for path in (_ROOT / "configs").glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=("wheel", "git"), help="a wheel of this folder, or its last commit by URL")
    parser.add_argument("--python", default=sys.executable, help="the new environment's (default: this one)")
    parser.add_argument("--demos", nargs="+", choices=demos, default=demos, help="default: all")
    parser.add_argument("--whole", action="store_true", help="run each demo to its end, and not for three steps")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.pop("PYTHONPATH", None)
        python, command = "env/bin/python", "env/bin/vlp-jax"
        _run(args.python, "-m", "venv", "env")
        if args.source == "wheel":
            _run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", _ROOT)
        package = next(Path("dist").glob("*.whl")) if args.source == "wheel" else f"git+{_ROOT.as_uri()}"
        _run(python, "-m", "pip", "install", "--no-compile", package)
        _require_all_files(next(Path("env/lib").glob("*/site-packages")))
        _run(command, "--version")
        shutil.copytree(_CHECKPOINT, "theirs")
        _run(command, "convert", "theirs/model_step_10.pt", "model", "--heads=4")
        _run(command, "export", "model", "--out=exported")
        for demo in args.demos:
            _run(python, "-m", "vlp_jax.main", f"--config={demo}", *(() if args.whole else _FEW_STEPS))
            if not json.loads(Path(f"runs/{demo}-demo/eval.json").read_text()):
                sys.exit(f"The demo of {demo} gave no scores.")
        _run(command, "report", *Path("runs").iterdir(), "--out=report.html")
        _from_shards_to_a_server(python, command)


def _from_shards_to_a_server(python: str, command: str) -> None:
    """Run the commands that need an extra, each after the install command that its refusal names."""
    _run(python, "-m", "vlp_jax.main", "--config=clip", "--workdir=tiny", *_FEW_STEPS)
    Path("all.parquet").write_bytes(b"PAR1")
    _install_what_is_missing(command, "prepare", "all.parquet", "--dry-run")
    shutil.copy(_ROOT / "tests/published.py", ".")
    _run(python, "-c", "import pathlib, published; published.write_hub_parquet(pathlib.Path('all.parquet'), range(20))")
    _run(command, "prepare", "*.parquet", "--detector=none", "--out=data")
    _run(command, "index", "tiny", "all.parquet", "--out=index")
    _run(command, "predict", "tiny", "all.parquet", "--text=a dog", "--out=scores.csv")
    _run(command, "export", "tiny", "--format=sentence-transformers", "--out=text-model")
    _install_what_is_missing(command, "export", "tiny", "--format=onnx", "--out=onnx-model")
    _run(command, "export", "tiny", "--format=onnx", "--out=onnx-model")
    _install_what_is_missing(command, "serve", "index")
    with subprocess.Popen([command, "serve", "index", "--port=0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(filter(None, (re.search(r"http://\S+/", line) for line in server.stdout or ())))[0]
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            best = json.load(fetch(f"{address}api/search?q=a+dog"))[0]
            for path in ("", "app.js", f"api/images/{best['id']}/thumbnail"):
                print(f"{len(fetch(address + path).read()):6,} bytes from /{path}")
        finally:
            server.terminate()


def _install_what_is_missing(*command: str) -> None:
    refusal = subprocess.run(command, capture_output=True, text=True)
    if refusal.returncode != 2 or " extra. Run " not in refusal.stderr:
        sys.exit(f"{refusal.stderr[-4000:]}\n{' '.join(command)} did not name a missing extra.")
    _run(*shlex.split(refusal.stderr.partition(" extra. Run ")[2]), "--no-compile")


def _require_all_files(installed: Path) -> None:
    sources = {f"vlp_jax/configs/{path.name}" for path in (_ROOT / "configs").glob("*.py")}
    sources |= {str(path.relative_to(_ROOT)) for path in (_ROOT / "vlp_jax").rglob("*.*") if path.suffix != ".pyc"}
    absent = sorted(name for name in sources if not (installed / name).exists())
    if absent := absent + ["LICENSE"] * (not list(installed.glob("vlp_jax-*.dist-info/licenses/LICENSE"))):
        sys.exit(f"The package lacks {', '.join(absent)}.")


def _run(*command: str | Path) -> None:
    began, shown = time.monotonic(), " ".join(map(str, command))
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\n{shown} ended with status {done.returncode}.")
    print(f"{time.monotonic() - began:4.0f} s  {shown[:110]}", flush=True)


if __name__ == "__main__":
    main()
