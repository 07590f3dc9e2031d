"""Checkpoints: how they are stored and verified, which is the best, and what a resumed run must share with one.

A checkpoint (version 2) is written in the background as `STEP.draft`, and is renamed once it is whole. Its three
folders are in Orbax's format.

- `params/`: The float32 parameters as training left them, by path, without those that `start` lists as frozen.
- `optimizer/`: Moments by path, update counts in sorted path order, loss scales, and the step and skip counts.
- `mined/`: Each source's hard negatives for the epoch, if it has any.
- `progress.json`, for the position: `format`, `version`, each source's (epoch, window, pack), and the mined tables'
  epochs and shapes.
- `progress.json`, for validation: The best score with its step, criterion and data digest; the last evaluated step;
  whether this step is `unscored`.
- `progress.json`, for what a resumed run must match: Settings, data fingerprints, the teacher's digest and pack shapes.
- `progress.json`, `start`: The size and CRC-32 of `start.safetensors`, the frozen paths, and the start's share in the
  model. It is null if the run needs no such file.
- `progress.json`, for checksums: `files`, with every other file's size and CRC-32, and its own `crc32`.

`start.safetensors` lies beside the checkpoints, and holds all float32 parameters of step 0, by path. Version 1 has
neither that file nor `start`.
"""
