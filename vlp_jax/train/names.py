"""The names of a workdir's files, for those who read it without JAX too."""

LOG, CONFIG, METRICS, LOCK, MARK = "log.txt", "config.json", "metrics.jsonl", ".lock", ".vlp_jax"
SCORES, SCORES_INFO, PREDICTIONS, WANDB = "eval.json", "eval_info.json", "predictions", "wandb.json"
STATUS = "status.json"
RESULTS = (SCORES, SCORES_INFO, PREDICTIONS, WANDB)  # which a run that starts again deletes
WRITTEN = (
    *(LOG, CONFIG, METRICS, STATUS, *RESULTS),
    *("model.json", "vocab.txt", "tokenizer_config.json", "vocab.json", "merges.txt", "checkpoints"),
)
BEST = "best/"  # in metrics.jsonl, before the closing scores of the best checkpoint


def predictions_file(split: str, table: str) -> str:
    return f"{PREDICTIONS}/{split}.{table}.jsonl"
