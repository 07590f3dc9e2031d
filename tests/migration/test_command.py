"""Commands as people paste them."""

import contextlib
import random
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.migration import published as p
from vlp_jax.errors import UserError
from vlp_jax.migration.command import parse_command, split_commands

FLAGS = "--model_name_or_path /m --do_train --learning_rate 1e-3"
SCRIPT = f"oscar/run_captioning.py {FLAGS}"


@pytest.mark.parametrize(
    ("command", "gpus"),
    [
        (f"python {SCRIPT}", 1),
        (f"CUDA_VISIBLE_DEVICES=0,2,3 python3 -u {SCRIPT}", 3),
        (f"python -m torch.distributed.launch --nproc_per_node=8 --master_port 29501 {SCRIPT}", 8),
        (f"python -m torch.distributed.launch --nnodes 2 --nproc_per_node 4 -m oscar.run_captioning {FLAGS}", 8),
        (f"CUDA_VISIBLE_DEVICES=0,1,2,3 torchrun --nproc-per-node 2 {SCRIPT}", 2),
        (f"/usr/bin/horovodrun -np 16 -H a:8,b:8 python {SCRIPT}", 16),
        (f"mpirun -np 4 -x NCCL_DEBUG=INFO python {SCRIPT}", 4),
        (f"srun -n 2 torchrun --nnodes=2 --nproc_per_node=3 {SCRIPT}", 6),
        (f"nohup env A=1 python {SCRIPT} > log.txt 2>&1 &", 1),
        (f"python {SCRIPT} 2>&1 | tee log.txt", 1),
        (f"docker run --rm image bash -c 'cd /src && horovodrun -np 5 python {SCRIPT}'", 5),
    ],
)
def test_launchers(migrate, command, gpus):
    for words in (command, shlex.split(command)):
        migrated = migrate("oscar", words)
        assert (migrated["packs_per_step"], migrated["optimizer.learning_rate"]) == (gpus, 1e-3)


@pytest.mark.parametrize(
    "text",
    [
        f"torchrun\xa0--nproc_per_node 2 \\\r {SCRIPT}\r",
        f"cd Oscar && export CUDA_VISIBLE_DEVICES=0,1; python {SCRIPT}",
        f"N=2\r\ntorchrun --nproc_per_node $N \\\r\n  {SCRIPT} \\ \r\n  --seed 88  # it's the default\r\n",
        f"torchrun --nproc_per_node 2 oscar/run_captioning.py\n  {FLAGS}\n  --output_dir runs/$(date +%s)",
        f'for lr in "1e-3"\ndo\n echo python {SCRIPT}\n'
        f"horovodrun -np ${{N:-2}} python {SCRIPT} --learning_rate ${{lr}}\ndone",
    ],
)
def test_shell_text_pasted_or_in_a_file(migrate, text):
    Path("my run.sh").write_text(f"#!/bin/bash\n{text}", encoding="utf-8-sig", newline="")
    for migrated in (
        migrate("oscar", text),
        migrate("oscar", ["sh", "my run.sh"]),
        migrate("oscar", ours=["my run.sh"]),
    ):
        assert (migrated["packs_per_step"], migrated["optimizer.learning_rate"]) == (2, 1e-3)


def test_a_shell_scripts_arguments_and_open_variables(migrate, refusal):
    Path("run.sh").write_text(f"for seed in 1 2; do python {SCRIPT} --seed $seed --warmup_steps ${{1:-5}}; done")
    assert "--seed uses $seed, whose value is not known" in refusal("oscar", "bash run.sh")
    migrated = migrate("oscar", "seed=2 bash run.sh 9")
    assert (migrated["seed"], migrated["optimizer.warmup_steps"]) == (2, 9)
    migrated = migrate("oscar", "seed=1 --drop_out 0", ours=["run.sh"])
    assert (migrated["seed"], migrated["optimizer.warmup_steps"], migrated["model.dropout"]) == (1, 5, 0)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"torchrun --nproc_per_node auto {SCRIPT}", "does not state its number of processes. Give --gpus"),
        (["horovodrun", "-np", "python", *SCRIPT.split()], "does not state its number of processes"),
        (f"python {SCRIPT} && python {SCRIPT} --scst", "starts 2 runs"),
        (f"S=1; if true; then S=2; fi; python {SCRIPT} --seed $S", "--seed uses $S"),
        (f"python {SCRIPT} $MORE_FLAGS", "uses $MORE_FLAGS"),
        (f"python {SCRIPT} --seed", "--seed needs a value"),
        (f"python {SCRIPT} --data_dir my data", "Quote a value that has spaces"),
        (f"python {SCRIPT} --data_dir 'x", "Check its quotes"),
        ("make train", "names no script"),
        ("bash absent.sh", "Cannot read absent.sh"),
    ],
)
def test_unclear_commands_are_refused(refusal, command, message):
    assert message in refusal("oscar", command)


def test_nothing_in_a_command_is_run(migrate):
    migrate("oscar", f"touch one; python {SCRIPT} --output_dir $(touch two) > three")
    assert sorted(path.name for path in Path().iterdir()) == [".config0.py.vlp-jax", "config0.py"]


def test_where_the_number_of_gpus_comes_from(migrate):
    def packs(*args, **kwargs):
        return migrate("uniter", *args, **kwargs)["packs_per_step"] // p.UNITER_FLICKR["gradient_accumulation_steps"]

    assert "Nothing tells how many GPUs" in migrate("uniter", (), p.UNITER_FLICKR).said
    assert packs((), p.UNITER_FLICKR | {"config": "config/base-16gpu.json"}) == 16
    assert packs((), p.UNITER_FLICKR) == 1
    Path("their.json").rename("base-8gpu.json")
    assert packs("--config base-8gpu.json") == 8
    assert packs("python train_itm.py --config base-8gpu.json") == 1
    assert packs("horovodrun -np 4 python train_itm.py --config base-8gpu.json") == 4
    assert packs("horovodrun -np 4 python train_itm.py --config base-8gpu.json", ours=["--gpus", 2]) == 2


def test_words_are_those_that_bash_finds():
    rng, lines = random.Random(0), []
    pieces = ["a", "1e-3", "é", "/", "=", "a#", "\\ ", "\\$", "\\;", "'b $A; \"'", '""']
    pieces += ["${A}", "${B}", "${C:-d}", '"$B \' |"']
    for _ in range(200):
        words = ("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 5)))
        lines.append("show" + "".join(rng.choice([" ", "\t", " \\\n  "]) + word for word in words) + "z")
    text = (
        'A=x; B="it\'s  y"\n' + "".join(line + rng.choice(["\n", " ; ", " && ", " # it's\n"]) for line in lines) + ":"
    )
    show = "show() { printf '%s\\1' \"$@\"; echo; }\n"
    printed = subprocess.run(["bash", "-c", show + text], capture_output=True, encoding="utf-8", check=True, env={})
    ours = [words[1:] for words in split_commands(text, "text", {}) if words[0] == "show"]
    assert ours == [line.split("\1")[:-1] for line in printed.stdout.splitlines()]


def test_any_text_is_parsed_or_refused():
    rng, parsed = random.Random(0), 0
    pieces = [
        *"'\"\\$(){};&|<>#=`\n ",
        "--",
        "-m",
        "-c",
        "-np",
        "bash",
        "a.py",
        "for",
        "in",
        "export",
        "torchrun",
        "A=",
        "2",
    ]
    for _ in range(3000):
        words = rng.choices(pieces, k=rng.randint(0, 8))
        with contextlib.suppress(UserError):
            command = parse_command(rng.choice([words, [" ".join(words)], ["".join(words)]]), ["a.py"], {}, {})
            assert (command.processes() or (0,))[0] >= 0
            parsed += command.script == "a.py"
    assert parsed > 50
