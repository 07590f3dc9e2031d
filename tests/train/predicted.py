"""Works out a workdir's scores again from its saved predictions."""

import json
import re

import numpy as np
import pytest

from vlp_jax.metrics.captions import caption_scores


def rows_of(folder, split, table):
    with (folder / "predictions" / f"{split}.{table}.jsonl").open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def assert_predictions_give_the_scores(folder):
    """Check a run that saved all its predictions, and return the names of its tables."""
    scores, info = (json.loads((folder / name).read_text()) for name in ("eval.json", "eval_info.json"))
    assert scores and scores.keys() == info.keys()
    for split, own in scores.items():
        assert info[split]["predictions"]
        own = {key.removeprefix("candidates/"): value for key, value in own.items()}
        own |= {key.replace("equal_text/", ""): value for key, value in own.items() if "equal_text/" in key}
        for table, saved in info[split]["predictions"].items():
            rows = rows_of(folder, split, table)
            assert 0 < len(rows) == saved["rows"] == saved["examples"]
            dataset, _, name = table.rpartition(".")
            found = {f"{dataset}/{key}".lstrip("/"): value for key, value in _figures(name, rows).items()}
            undecided = 100 * np.mean([_is_tied(row) for row in rows]) + 1e-12
            assert found and found == pytest.approx({key: own[key] for key in found}, rel=1e-3, abs=undecided), table
    return {table for own in info.values() for table in own["predictions"]}


def _is_tied(row):
    """Whether a right and a wrong hit have one score. The row then shows one of the orders that the figures average."""
    right, wrong = ({hit["score"] for hit in row.get("found", ()) if hit["right"] == side} for side in (True, False))
    return bool(right) and max(right) in wrong


def _figures(table, rows):
    if "found" in rows[0]:
        for row in rows:
            assert all(hit["right"] for hit in row["found"] if hit["image"] == row["image"])
            assert not any(hit["right"] for hit in row["found"][: (row["rank"] or 99) - 1])
        way = re.sub(r"^(rerank\d+)_", r"\1/", table)
        return {f"{way}_r{k}": 100 * np.mean([(row["rank"] or np.inf) <= k for row in rows]) for k in (1, 5, 10)}
    if "references" in rows[0]:
        return caption_scores([row.get("scored", row["caption"]) for row in rows], [row["references"] for row in rows])
    if "heads" in rows[0]:
        known = {head: [row["heads"][head] for row in rows if row["heads"][head]["label"]] for head in rows[0]["heads"]}
        return {f"{head}/example_acc": 100 * _accuracy(own) for head, own in known.items() if own}
    if "labels" in rows[0]:
        ours, theirs = ({(r["id"], s["from"], s["to"]) for r in rows for s in r[key]} for key in ("aspects", "labels"))
        return {"ae_rec": round(100 * len(ours & theirs) / len(theirs), 2)}
    if table == "answers":
        return {"acc": 100 * np.mean([row["score"] for row in rows])}
    if table == "pretrain":  # Oscar's has the contrast's verdict first, and then the masked words.
        verdicts, words = [row["targets"][0] for row in rows], [word for row in rows for word in row["targets"][1:]]
        return {"contrast/acc": _accuracy(verdicts), "mlm/acc": _accuracy(words)}
    targets = [target for row in rows for target in row["targets"]]
    assert min((target["region"] for target in targets if "region" in target), default=0) == 0
    if "error" in targets[0]:
        return {f"{table}/loss": np.mean([target["error"] for target in targets])}
    return {f"{table}/acc": _accuracy(targets)}


def _accuracy(targets):
    return np.mean([one["right"] if "right" in one else one["label"] == one["predicted"] for one in targets])
