"""How to migrate the commands of Oscar and VinVL, with the defaults of the 2021 release. Each task has a module."""

from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.errors import UserError
from vlp_jax.migration.table import Original, UnsupportedTask
from vlp_jax.recipes.oscar.migration import captioning, pretraining, questions, retrieval


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix != ".bin":
        return files.read_json_object(path)
    saved = read_torch_file(path)
    if not isinstance(saved, dict) or "data_dir" not in saved:
        raise UserError(f"{path} does not hold Oscar's flags. Give a checkpoint's training_args.bin.")
    return saved


_NLVR2 = UnsupportedTask(
    "NLVR2 with Oscar",
    ["run_nlvr.py"],
    matches=lambda options: options.get("task_name") == "nlvr",
    remedy="The recipe uniter_classify trains UNITER on NLVR2, and on other texts about two pictures.",
)
ORIGINAL = Original(
    "Oscar",
    (*captioning.SCRIPTS, *retrieval.SCRIPTS, *questions.SCRIPTS, *pretraining.SCRIPTS),
    read_file=_read_file,
    saved_as="training_args.bin",
    short_flags={"-j": "workers"},
    unsupported=(_NLVR2, UnsupportedTask("visual commonsense reasoning (VCR)", ["run_vcr.py"])),
)
