"""The names of a workdir's files, for those who read it without JAX too."""

LOG, CONFIG, METRICS, LOCK, MARK = "log.txt", "config.json", "metrics.jsonl", ".lock", ".vlp_jax"
SCORES, SCORES_INFO, PREDICTIONS, WANDB = "eval.json", "eval_info.json", "predictions", "wandb.json"
STATUS, TENSORBOARD, CHECKPOINTS = "status.json", "tensorboard", "checkpoints"
EVALUATIONS = "evaluations"  # a folder for each evaluation that is not of the run's final model on its own data
EARLIER = "earlier"  # a folder for each run that was here before the present one
CHECKPOINTED = ".checkpointed"  # It tells a run whose checkpoints are out of reach from one that never saved any.
RESULTS = (METRICS, SCORES, SCORES_INFO, PREDICTIONS, EVALUATIONS)
CARD_FILES = ("model.json", "vocab.txt", "tokenizer_config.json", "vocab.json", "merges.txt")
WRITTEN = (LOG, CONFIG, STATUS, WANDB, *RESULTS, *CARD_FILES, CHECKPOINTS)
BEST = "best/"  # in metrics.jsonl, before the closing scores of the best checkpoint


def predictions_file(split: str, table: str) -> str:
    return f"{PREDICTIONS}/{split}.{table}.jsonl"
