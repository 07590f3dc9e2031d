"""The comparison of our own two precisions."""

from benchmarks.against_float32 import compare_case
from benchmarks.alternation import Turn
from benchmarks.trial import Trial


def test_the_precisions_take_turns_after_a_warm_up_and_the_ratio_favours_the_quicker(tmp_path):
    events = []

    class Scripted:
        unit, most_layers = "things", 6

        def __init__(self, trial):
            assert (trial.layers, trial.overrides["remat"], list(trial.scratch.iterdir())) == (6, True, [])
            (trial.scratch / "data").touch()
            self.precision = trial.overrides["precision"]

        def prepare(self):
            pass

        def our_turn(self, number):
            events.append(f"{self.precision}:{number}")
            return Turn({"float32": 4, "bfloat16": 2}[self.precision])

    result = compare_case(Scripted, Trial("made_up", 2, 12, "", tmp_path, overrides={"remat": True}))
    assert " ".join(events) == "float32:0 bfloat16:0 bfloat16:0 float32:0 float32:1 bfloat16:1"
    assert (result["ratio"], result["per_second"], result["baseline_per_second"]) == (2, 0.5, 0.25)
