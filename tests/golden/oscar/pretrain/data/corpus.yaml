corpus: coco_gqa
corpus_file: corpus.tsv
image_label_path: {coco: coco, gqa: gqa}
image_feature_path: {coco: coco, gqa: gqa}
