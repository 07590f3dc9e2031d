"""The benchmarks' harness: turns, tables, the chart and the budget. No speed is judged here."""

import importlib
import json
import os
import sys
import time
import types

import jax
import numpy as np
import pytest

from benchmarks import alternation, gpu, run, suite, training
from benchmarks.baseline import Baseline, Call
from benchmarks.compilations import Compilations
from benchmarks.schedule import Job, Schedule
from benchmarks.table import speed_table
from benchmarks.trial import Trial
from tests.cases import in_turn
from vlp_jax.nn import parameters
from vlp_jax.train.distributed import mesh

MACHINE = {"device": "cpu", "cpu": "Some CPU", "cores": 2}
FAST = {"case": "pretrain", "ratio": 2.0, "ratio_spread": [1.9, 2.125], "compiled_ratio": 0.8, "fill": 0.98} | MACHINE


def python(code):
    return [sys.executable, "-S", "-c", code]


class Scripted(Baseline):
    """An eager call takes 6 s and a compiled one 3 s, of which the optimiser takes 2. Some calls also compile."""

    def __init__(self, events, compiling=0):
        self.events, self.compiling = events, compiling

    def run(self, call, compiled=False, repeats=1):
        self.events.append(call.task + "*" * compiled)
        new = compiled and self.compiling > 0
        self.compiling -= new
        return {"seconds": 100 if new else 3 if compiled else 6, "update_seconds": 2, "new_graphs": new}


def test_sides_take_turns_and_claim_memory_only_when_they_take_over(tmp_path):
    events = []
    case = types.SimpleNamespace(
        trial=Trial("made_up", 2, 1, "", tmp_path),
        unit="things",
        memory="claimed",
        our_claim=lambda: events.append("our_claim"),
        our_turn=lambda number: events.append("ours") or alternation.Turn(1.5),
        their_claim=lambda: Call("claim", ()),
        their_turn=lambda number: [Call("step", (), weight=0.5)],
        shares=lambda flops: {},
    )
    rounds = alternation.Rounds(case, Scripted(events), types.SimpleNamespace(programs=0)).run()
    assert " ".join(events) == "release our_claim ours claim step step* step* step release our_claim ours"
    assert [(one["ratio"], one["compiled_ratio"]) for one in rounds] == [(2, 1)] * 2


def test_a_call_that_compiled_is_timed_again_but_not_for_ever():
    assert Scripted([], compiling=1).seconds(Call("step", ()), compiled=True) == 3
    with pytest.raises(RuntimeError, match="compiled in each"):
        Scripted([], compiling=9).seconds(Call("step", ()), compiled=True)


def test_a_part_of_a_step_pays_its_share_of_the_optimiser():
    assert Scripted([]).seconds(Call("step", (), update_share=0.25), compiled=False) == 4.5


def test_our_compilation_is_counted_once():
    compilations, function, began = Compilations(), jax.jit(lambda x: jax.jit(lambda y: y * 3)(x) + 1), time.time()
    function(1.0), function(2.0)
    assert compilations.programs == 1 and 0 < compilations.seconds() <= time.time() - began


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(run.AGAINST_PYTORCH, always=["mabsa_decode"]))
def test_our_side_of_a_case_can_be_built(name, tmp_path):
    module, kind = run.AGAINST_PYTORCH[name]
    case = getattr(importlib.import_module(f"benchmarks.{module}"), kind)(Trial(name, 1, 1, "", tmp_path))
    assert case.their_turn(0)


def test_the_table_has_only_the_columns_with_figures():
    assert speed_table({"pretrain": FAST, "clip4mc": {"error": "failed: a | b"}}).splitlines() == [
        "| Case | `ratio` (range) | `compiled_ratio` (range) | `fill`, ours and baseline |",
        "|---|---|---|---|",
        "| `pretrain` | 2.00 (1.90 to 2.12) | 0.800 | 0.980 |",
        "| `clip4mc` | failed: a / b |  |  |",
    ]


def test_the_suite_goes_on_after_a_failure_and_keeps_other_cases(tmp_path, monkeypatch, capsys):
    out, chart = tmp_path / "results.json", tmp_path / "speed.svg"
    out.write_text(json.dumps({"affection": FAST | {"ratio": 7.0}}))
    programs = {"clip4mc": "raise SystemExit('no memory')", "pretrain": f"print({json.dumps(FAST)!r})"}
    monkeypatch.setattr(run, "command", lambda case, args: python(programs[case]))
    assert suite.main(["clip4mc", "pretrain", f"--out={out}"]) == 1
    results = json.loads(out.read_text())
    assert {name: one.get("ratio") for name, one in results.items()} == {"pretrain": 2, "clip4mc": None, "affection": 7}
    assert "| `clip4mc` | failed with status 1: no memory |" in capsys.readouterr().out

    assert suite.main(["--draw-only", f"--out={out}", f"--chart={chart}"]) == 0
    drawn = chart.read_text()
    assert all(text in drawn for text in ("pretrain", "7.00", "0.80", "torch.compile", "Some CPU, 2 cores"))
    assert "clip4mc" not in drawn


def test_the_suite_does_not_overwrite_another_file(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert suite.main(["pretrain", f"--out={tmp_path / 'notes'}"]) == 2
    assert "Give another --out" in capsys.readouterr().err


def test_the_budget_ends_what_runs_and_leaves_out_the_rest(tmp_path):
    programs = {"quick": "", "slow": "import os, time; print(os.getpid(), flush=True); time.sleep(60)", "late": ""}
    quick, slow, late = (Job(name, python(code), tmp_path / name) for name, code in programs.items())
    began = time.monotonic()
    Schedule([quick, slow, late], slots=1, longest_turn=60).run(began + 2)
    assert time.monotonic() - began < 10
    assert (quick.status, slow.status, late.status, late.lines()) == (0, None, None, [])
    assert gpu.case_result(slow)["error"].startswith("cut off") and gpu.case_result(late)["error"] == "not run"
    with pytest.raises(ProcessLookupError):
        os.kill(int(slow.lines()[0]), 0)


def test_a_job_that_hangs_in_its_turn_has_failed(tmp_path):
    code = f"import time; open({str(tmp_path / 'gate')!r}, 'w').close(); time.sleep(60)"
    job = Job("hanging", python(code), tmp_path / "log", gate=tmp_path / "gate")
    Schedule([job], slots=1, longest_turn=0.2).run(time.monotonic() + 50)
    assert gpu.case_result(job)["error"] == "failed by signal SIGKILL: Its timing took over 0.2 s, so it was ended."


def test_nothing_else_runs_while_a_job_is_timed(tmp_path):
    ticks, gate, done = (str(tmp_path / name) for name in ("ticks", "gate", "done"))
    ticking = f"import os, time\nwhile not os.path.exists({done!r}): print(flush=True); time.sleep(0.005)"
    timed = f"""import os, time
while not os.path.exists({ticks!r}) or not os.path.getsize({ticks!r}): time.sleep(0.01)
open({gate!r}, "w").close()
while os.path.exists({gate!r}): time.sleep(0.01)
time.sleep(0.1); before = os.path.getsize({ticks!r}); time.sleep(0.3)
print(os.path.getsize({ticks!r}) - before); open({done!r}, "w").close()"""
    jobs = [
        Job("ticking", python(ticking), tmp_path / "ticks"),
        Job("timed", python(timed), tmp_path / "timed", gate=tmp_path / "gate"),
    ]
    Schedule(jobs, slots=2, longest_turn=30).run(time.monotonic() + 30)
    assert [job.status for job in jobs] == [0, 0] and jobs[1].lines() == ["0"] and jobs[0].paused_seconds > 0.3


def test_no_job_is_timed_before_an_urgent_one(tmp_path):
    def job(name, after, **options):
        gate = str(tmp_path / f"{name}.gate")
        code = f"""import os, time
while not os.path.exists({after!r}): time.sleep(0.01)
time.sleep(0.2); open({gate!r}, "w").close()
while os.path.exists({gate!r}): time.sleep(0.01)"""
        return Job(name, python(code), tmp_path / name, gate=tmp_path / f"{name}.gate", **options)

    jobs, ended = [job("urgent", str(tmp_path / "early.gate"), urgent=True), job("early", str(tmp_path))], []
    Schedule(jobs, 2, 30, lambda job: ended.append(job.name)).run(time.monotonic() + 30)
    assert ended == ["urgent", "early"]


@pytest.mark.torch
def test_the_compiled_side_computes_the_same_with_few_graphs_and_leaves_eager_alone():
    import copy

    import torch
    from transformers import BertConfig

    from benchmarks import torch_compiling
    from benchmarks.torch_oscar import Oscar
    from benchmarks.torch_worker import AdamW

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "num_hidden_layers": 2}
    eager = Oscar(BertConfig(vocab_size=9, **sizes), 5).eval()
    compiled = copy.deepcopy(eager)
    optimizers = {model: AdamW(model) for model in (eager, compiled)}
    regions, graphs = torch_compiling.Regions(compiled, optimizers[compiled], backend="eager"), []
    regions.switch(True)
    for rows, words in ((3, 4), (5, 7)):
        ids, mask = torch.randint(9, (rows, words)), torch.ones(rows, words + 2, words + 2)
        batch = {"ids": ids, "types": 0 * ids, "labels": ids, "regions": torch.randn(rows, 2, 5), "mask": mask}
        for model, optimizer in optimizers.items():
            model("caption", batch).backward()
            optimizer.step()
        graphs.append(torch_compiling.graphs())
    assert 0 < graphs[0] == graphs[1]
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=1e-6)
    regions.switch(False)
    assert not any("forward" in vars(module) for module in compiled.modules()) and "head" not in vars(compiled)


@pytest.mark.torch
def test_one_graph_serves_all_layers():
    import torch
    from transformers import BartConfig, BartModel, BertConfig, BertModel

    from benchmarks import torch_compiling
    from benchmarks.torch_worker import AdamW

    sizes = {"vocab_size": 9, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    bart = BartConfig(**sizes, decoder_layers=3, encoder_ffn_dim=8, decoder_ffn_dim=8, use_cache=False)
    for model, stacks in ((BertModel(BertConfig(**sizes, intermediate_size=8)), 1), (BartModel(bart), 2)):
        torch.compiler.reset()
        torch_compiling.Regions(model, AdamW(model), backend="eager").switch(True)
        before = torch_compiling.graphs()
        model(torch.randint(9, (3, 5)))
        assert torch_compiling.graphs() - before == stacks


@pytest.mark.torch
def test_the_baseline_adds_up_the_gradients_of_a_calls_batches_and_updates_once(tmp_path, monkeypatch):
    import torch

    from benchmarks import torch_worker

    class Linear(torch.nn.Linear):
        def forward(self, task, batch):
            return super().forward(batch["x"]).sum()

    model, gradients = Linear(2, 1), []
    monkeypatch.setattr(torch_worker, "_model", lambda sizes: model)
    monkeypatch.setattr(torch_worker.AdamW, "step", lambda _: gradients.append(model.weight.grad.tolist()))
    paths = [str(tmp_path / f"{number}.npz") for number in range(2)]
    for path, x in zip(paths, ([1, 0], [1, 3]), strict=True):
        np.savez(path, x=np.float32(x))
    worker = torch_worker.Worker({"model": "Towers", "device": "cpu", "dtype": "float32", "compiled": False})
    worker.answer("itm", paths, compiled=False, repeats=2)
    assert gradients == [[[2, 3]], [[2, 3]]]


def test_on_a_gpu_both_sides_of_pretrain_take_the_presets_packs_for_an_update(tmp_path, monkeypatch, tiny_recipe):
    def tiny_model(trial, name, *paths, packs_per_step):
        recipe, settings = tiny_recipe({"packs_per_step": packs_per_step, "examples_per_pack": 4})
        params = parameters.complete(recipe.model, {}, 0, mesh.replicated(one_device))
        return types.SimpleNamespace(recipe=recipe, settings=settings, mesh=one_device, params=params)

    one_device, queued = mesh.make_mesh(1), []
    assert training.packs_per_device("pretrain") == 1
    monkeypatch.setattr(training, "accelerated", lambda: True)
    monkeypatch.setattr(training.flickr_like, "write", lambda folder: ())
    monkeypatch.setattr(Trial, "model", tiny_model)
    case = training.Pretrain(Trial("pretrain", 2, 1, "", tmp_path))
    case.ours.report = types.SimpleNamespace(skipped=0)
    monkeypatch.setattr(case.ours, "_queue", lambda objective, packs, steps: queued.append(packs))

    _, plan = case.ours.step("mlm", 1)
    assert {len(array) for array in jax.tree.leaves(queued)} == {6}
    assert plan.tokens == sum(one.tokens for one in case.ours.epochs["mlm"][6:12])

    calls = case.their_turn(0)
    assert [len(call.batches) for call in calls] == [6] * 4
    slots = [
        sum(batch["text_mask"].size + batch["region_mask"].size + len(batch["ids"]) for batch in call.batches)
        for call in calls
    ]
    # If a slot takes a second, a real token takes as many seconds as it has slots.
    seconds = sum(call.weight * own for call, own in zip(calls, slots, strict=True))
    assert seconds == pytest.approx(1 / case.fills()["baseline_fill"])
