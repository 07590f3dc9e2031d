"""`vlp-jax migrate`: from the training command of an original to a config file. Nothing here knows a system.

`table` has the terms in which a system describes its original's scripts. With such a description, `command` takes the
user's command apart, `reading` finds each option's value, `draft` turns options into settings, and `writing` writes
the config.

For comparison, this is how each system's own rules turn micro-batches into packs. With B as the original's batch
option, A its gradient accumulation and G its number of GPUs, the scripts get these `examples_per_pack`,
`packs_per_step` and `optimizer.pack_mean_divisor`:

- UNITER's and LightningDOT's `pretrain.py`, and `train_affection.py`: the examples in B tokens, A * G, and G.
- UNITER's `train_itm.py`: B, A * G, and G.
- UNITER's hard negatives: 2 (1 if B is odd), enough for B * G pairs, and half the packs, since both directions are
  added.
- LightningDOT's `train_itm.py`, and Oscar: B, A * G, and A * G.
- VLP-MABSA, which runs on one GPU: B, 1, and 1.
- CLIP4MC: a divisor of B // G near 10, enough for (B // G) * G clips, and none, since the step has one loss.

The examples in B tokens are measured on up to 131,072 examples of each data set. G is the first that is known of:
`--gpus`; the count given to `horovodrun`, `torchrun`, `torch.distributed.launch`, `mpirun` or `srun`; for Oscar, the
command's `CUDA_VISIBLE_DEVICES`; the count that a run recorded; 1 for a plain `python` command, except Oscar's; the
count in a file name such as `base-8gpu.json`; and 1, with a warning.
"""
