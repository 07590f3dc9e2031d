corpus: coco_gqa_googlecc
corpus_file: corpus.tsv
image_label_path:
  coco: labels/coco
  gqa: labels/gqa
  googlecc: labels/googlecc
  sbu: labels/sbu
image_feature_path:
  coco: features/coco
  gqa: features/gqa
  googlecc: features/googlecc
  sbu: features/sbu
