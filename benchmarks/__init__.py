"""Speed against PyTorch. docs/performance.md has the method and the figures.

The method in detail:

- The baselines use PyTorch 2.13 and the layers of `transformers`, and batch and pad as the originals do. Oscar's follow
  the defaults of its 2021 release, and a test holds them to its recorded values. Models have base size and random
  weights.
- The data is random, with realistic lengths. Captions and images follow Flickr8k: 12.5 pieces on average, and 10 to 100
  regions (mean 23), for Oscar each with a tag. Posts follow Twitter-2015: 20.4 ± 7.4 pieces, 1.5 aspects and 36
  regions, with an assumed opinion for each aspect and an adjective-noun pair of two pieces. Passages follow ChID: 104
  pieces on average, with idioms of 4.
- MKL reserves its AVX-512 kernels for Intel's CPUs, which more than halves the speed of PyTorch's products here. The
  suite switches those kernels on, unless `VLP_STOCK_MKL=1` is set.
- `torch.compile` covers the blocks, heads and optimiser update, with dynamic shapes. A graph break is an error.
- The sides take turns after warm-up, and the one that ends a round begins the next. Our turn is timed again if it
  compiled or its heap grew by 1 GB, which happens only early in a run.
- Memory. Our process keeps freed memory, as our commands do, and PyTorch uses the default allocator. If both do not
  fit, a side takes its memory back in an untimed step. On an accelerator, both keep their memory, and the baselines
  take whole batches.
- `pretrain` and `uniter_pretrain` are timed per real token, and `affection` per passage, because the sides batch the
  same data differently. The baseline's time per slot comes from evenly spaced batches of its length-sorted bucket, and
  its slots per token or passage from the whole bucket.

A round of each case is as follows.

- `pretrain`: a step of 88 pairs each for `itm`, `mlm`, `mrfr` and `mrckl`, weighted 4 : 2 : 1 : 1 as published. It
  includes dropout, clipping and the optimiser, but not loading. On an accelerator a step has six such batches and one
  update, as on each GPU of the published run.
- `uniter_pretrain`: the same, weighted 2 : 2 : 1 : 1, with optimal transport.
- `mabsa_pretrain`: a step of each of the five objectives. The baseline pads 32 posts, scores the vocabulary at padding
  too, and encodes twice for aspects and opinions. Our packs have 6% of padding.
- `clip4mc`: a step of ViT-B/16 on 4 clips of 16 frames and texts of 10 to 35 pieces, with the label swap and the
  published frozen layers, without gradient caching. Only our time includes the crop.
- `clip`: a step of `clip:base` on SigLIP 2's base size, with 8 pairs on a CPU and 128 on an accelerator. The baseline
  is `transformers`' model with its own loss, and PyTorch's fused AdamW.
- `oscar_caption`: a step on one pack of about 64 captions.
- `affection`: a step of 32 with `max-pooling-masked`, without context. The baseline pads both views, and encodes the
  lone idiom for every passage.
- `oscar_scst`: a step on 16 images, with 5 full-length samples each and a greedy caption. Both sides then return their
  memory. The baseline is timed on 4 images, with a quarter of an update. Only our time includes the reward.
- `retrieval_eval`: 80 images and 400 captions. Only our time includes reading and packing.
- `mabsa_decode`: 160 posts, 16 at a time, with 4 beams, for 10 classes and the end. The baseline decodes 32 posts. Only
  our time includes reading and packing.
- `oscar_decode`: 8 images, with 5 beams, for all 19 steps. The baseline decodes 2 images, and encodes tags and regions
  for every beam and step. Only our time includes reading, packing and making text.
- `clip4mc_reward`: a step of 4 environments with 32 prompts.
- `search_command`: a whole process on each side. Ours also searches 10,000 vectors, and its scores must equal theirs.
"""
