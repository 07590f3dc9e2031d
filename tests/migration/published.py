"""The values of the originals' published recipes."""

TASKS = ["itm", "mlm", "mrfr", "mrckl"]
REGIONS = {"max_txt_len": 60, "conf_th": 0.2, "max_bb": 100, "min_bb": 10, "num_bb": 36}
LOOP = {"optim": "adamw", "betas": [0.9, 0.98], "learning_rate": 5e-5, "weight_decay": 0.01, "dropout": 0.1}
LOOP |= {"seed": 42, "fp16": True, "n_workers": 4, "pin_mem": True, "output_dir": "/storage/run"}


def data_sets(**ratios):
    def entry(name, split):
        return {"name": name, "db": [f"/txt/{name}_{split}.db/"], "img": [f"/img/{name}/"], "tasks": TASKS}

    training = [entry(name, "train") | {"mix_ratio": ratio} for name, ratio in ratios.items()]
    return {"train_datasets": training, "val_datasets": [entry(name, "val") for name in ratios]}


HELD_OUT = {"val_txt_db": "/txt/val.db", "val_img_db": "/img/f", "test_txt_db": "/txt/test.db", "test_img_db": "/img/f"}
FLICKR = HELD_OUT | {"train_txt_dbs": ["/txt/train.db"], "train_img_dbs": ["/img/f"]}
COCO = HELD_OUT | {"train_txt_dbs": ["/txt/train.db", "/txt/restval.db"], "train_img_dbs": ["/img/train", "/img/val"]}

_PRETRAINING = REGIONS | LOOP | {"mrm_prob": 0.15, "grad_norm": 5.0, "warmup_steps": 10_000}
_PRETRAINING |= {"train_batch_size": 10_240, "val_batch_size": 10_240, "gradient_accumulation_steps": 6}
_UNITER = {"model_config": "/src/config/uniter-base.json", "checkpoint": "/pretrain/uniter-base.pt"}
_LARGE = {"model_config": "/src/config/uniter-large.json", "checkpoint": "/pretrain/uniter-large.pt"}
UNITER_PRETRAIN = _PRETRAINING | _UNITER | {"itm_neg_prob": 0.5, "itm_ot_lambda": 0.1}
UNITER_PRETRAIN |= {"num_train_steps": 200_000, "valid_steps": 5000}
UNITER_PRETRAIN |= data_sets(coco=[6, 8, 4, 4], vg=[9, 12, 6, 6], cc=[9, 12, 6, 6], sbu=[6, 8, 4, 4])
UNITER_IN_DOMAIN = UNITER_PRETRAIN | data_sets(coco=[2, 2, 1, 1], vg=[2, 2, 1, 1]) | {"gradient_accumulation_steps": 2}
UNITER_LARGE = UNITER_PRETRAIN | _LARGE | {"train_batch_size": 6144, "gradient_accumulation_steps": 4}
UNITER_LARGE |= {"num_train_steps": 500_000, "valid_steps": 10_000}
_RANKING = REGIONS | LOOP | _UNITER | {"compressed_db": False, "margin": 0.2, "grad_norm": 2.0, "full_val": True}
UNITER_FLICKR = _RANKING | FLICKR | {"train_batch_size": 40, "gradient_accumulation_steps": 4, "negative_size": 1}
UNITER_FLICKR |= {"inf_minibatch_size": 40, "num_train_steps": 20_000, "valid_steps": 2000, "warmup_steps": 2000}
UNITER_HARD = _RANKING | COCO | {"train_batch_size": 8, "negative_size": 399, "hard_neg_size": 31}
UNITER_HARD |= {"inf_minibatch_size": 400, "num_train_steps": 5000, "valid_steps": 500, "warmup_steps": 500}
UNITER_HARD_LARGE = UNITER_HARD | _LARGE | {"learning_rate": 3e-5, "full_val": False}
_ANSWERING = REGIONS | LOOP | _UNITER | {"grad_norm": 2.0, "valid_steps": 500, "seed": 42, "fp16": True}
UNITER_VQA = _ANSWERING | {"train_batch_size": 5120, "gradient_accumulation_steps": 5, "learning_rate": 8e-5}
UNITER_VQA |= {"lr_mul": 10.0, "num_train_steps": 6000, "warmup_steps": 600, "val_batch_size": 10_240}
UNITER_VQA |= {"train_txt_dbs": [f"/txt/vqa_{name}.db" for name in ("train", "trainval", "vg")]}
UNITER_VQA |= {"train_img_dbs": ["/img/train", "/img/val", "/img/vg"]}
UNITER_VQA |= {"val_txt_db": "/txt/vqa_devval.db", "val_img_db": "/img/val"}
UNITER_VQA_LARGE = UNITER_VQA | _LARGE | {"train_batch_size": 3072, "gradient_accumulation_steps": 4}
UNITER_VQA_LARGE |= {"learning_rate": 5e-5, "num_train_steps": 5000, "warmup_steps": 500}
UNITER_VE = _ANSWERING | HELD_OUT | {"train_txt_db": "/txt/ve_train.db/", "train_img_db": "/img/f"}
UNITER_VE |= {"train_batch_size": 4096, "val_batch_size": 4096, "gradient_accumulation_steps": 4}
UNITER_VE |= {"learning_rate": 8e-5, "num_train_steps": 4000, "warmup_steps": 400}
UNITER_NLVR2 = UNITER_VE | {"train_txt_db": "/txt/nlvr2_train.db", "model": "paired-attn", "use_img_type": True}
UNITER_NLVR2 |= {"train_batch_size": 10_240, "gradient_accumulation_steps": 1, "learning_rate": 3e-5, "seed": 77}
UNITER_NLVR2 |= {"num_train_steps": 8000, "warmup_steps": 800}

_TOWERS = {"txt_model_config": "bert-base-cased", "img_model_config": "./config/img_base.json", "project_dim": 768}
_STARTS = {"txt_model_type": "bert-base", "img_model_type": "uniter-base", "img_checkpoint": "data/uniter-base.pt"}
DOT_PRETRAIN = _PRETRAINING | _TOWERS | _STARTS | {"model_config": "./config/img_base.json", "n_workers": 3, "rank": 0}
DOT_PRETRAIN |= {"itm_neg_prob": 0.0, "itm_ot_lambda": 0.0, "neg_size": 128, "nce_temp": 1.0, "decay": "linear"}
DOT_PRETRAIN |= {"num_train_steps": 300_000, "valid_steps": 10_000}
DOT_PRETRAIN |= data_sets(coco_cap=[16, 8, 4, 4], vg_cap=[16, 12, 6, 6], cc=[16, 12, 6, 6], sbu=[16, 8, 4, 4])
DOT_EVALUATION = REGIONS | _TOWERS | HELD_OUT | {"itm_global_file": "meta.json", "seed": 42, "fp16": True}
DOT_FLICKR = DOT_EVALUATION | _STARTS | FLICKR | {"train_batch_size": 64, "gradient_accumulation_steps": 1}
DOT_FLICKR |= {"learning_rate": 2e-5, "warmup_steps": 100, "valid_steps": 500, "num_train_epochs": 15, "n_workers": 0}
DOT_FLICKR |= {"num_hard_negatives": 0, "hard_negatives_sampling": "none", "inf_minibatch_size": 0}
DOT_COCO = DOT_FLICKR | COCO | {"num_train_epochs": 20, "val_batch_size": 256}


def oscar(script, rate, batch, epochs, more):
    start = f"python oscar/run_{script}.py --model_name_or_path models/base/ep_67 --do_train --do_lower_case"
    rest = f"--learning_rate {rate} --per_gpu_train_batch_size {batch} --num_train_epochs {epochs} --output_dir out/"
    return f"{start} --add_od_labels {rest} {more}"


VALIDATED = "--evaluate_during_training --save_steps"
TIED = "--tie_weights --freeze_embedding"
SMOOTHED = f"{TIED} --label_smoothing 0.1 --drop_worst_ratio 0.2 --drop_worst_after 20000"
LISTS = f"{VALIDATED} 5000 --num_captions_per_img_val 20 --eval_caption_index_file top20.pt --od_label_type vg"
_ANSWERING = "-j 4 --model_type bert --model_name_or_path models/base --do_lower_case --img_feature_dim 2054 --seed 88 "
_ANSWERING += "--img_feature_type faster_r-cnn --per_gpu_eval_batch_size 256 --drop_out 0.3 --weight_decay 0.05 "
_ANSWERING += "--warmup_steps 0 --evaluate_during_training --logging_steps 4000 --output_dir results"
_VQA = f"python oscar/run_vqa.py {_ANSWERING} --task_name vqa_text --data_dir datasets/vqa/2k --data_label_type mask "
_VQA += "--txt_data_dir datasets/vqa/2k --label_file datasets/vqa/cache/trainval_ans2label.pkl --img_feat_format pt "
_VQA += "--max_seq_length 128 --max_img_seq_length 50 --loss_type bce --classifier linear --cls_hidden_scale 3 "
_VQA += "--num_train_epochs 25"
OSCAR_VQA = f"{_VQA} --do_train --per_gpu_train_batch_size 32 --learning_rate 5e-05 --save_epoch 1"
OSCAR_VQA_LARGE = f"{_VQA} --do_train_val --per_gpu_train_batch_size 24 --learning_rate 3e-05 --save_after_epoch 15"
_GQA_ANSWERS = "datasets/GQA/questions1.2/trainval_testdev_all"
OSCAR_GQA = f"python oscar/run_gqa.py {_ANSWERING} --task_name gqa --data_dir datasets/GQA/0.4true --do_train "
OSCAR_GQA += f"--label_file {_GQA_ANSWERS}_ans2label.pkl --label2ans_file {_GQA_ANSWERS}_label2ans.pkl --loss_type xe "
OSCAR_GQA += "--data_label_type all --train_data_type all --eval_data_type bal --max_seq_length 165 --save_epoch 2 "
OSCAR_GQA += "--max_img_seq_length 45 --per_gpu_train_batch_size 48 --learning_rate 5e-05 --num_train_epochs 5"
OSCAR_PRETRAIN = "python -m torch.distributed.launch --nproc_per_node=8 oscar/run_oscarplus_pretrain.py --do_train "
OSCAR_PRETRAIN += "--data_dir corpus --dataset_file corpus.yaml --on_memory --output_dir out --bert_model bert "
OSCAR_PRETRAIN += "--model_name_or_path bert-base-uncased --do_lower_case --use_b 1 --use_img_layernorm 1 "
OSCAR_PRETRAIN += "--max_seq_length 35 --max_img_seq_length 50 --img_feature_dim 2054 --drop_out 0.1 "
OSCAR_PRETRAIN += "--textb_sample_mode 1 --texta_false_prob 0.25 --learning_rate 5e-05 --warmup_steps 0 "
OSCAR_PRETRAIN += "--max_grad_norm 10.0 --gradient_accumulation_steps 1 --train_batch_size 8 --max_iters 2000000 "
OSCAR_PRETRAIN += "--ckpt_period 10000 --log_period 100"

_BART = "--checkpoint_dir ./ --model_config config/pretrain_base.json --log_dir logs"
MABSA_PRETRAIN = f"python pretrain.py --dataset MVSA info.json {_BART} --epochs 41 --mrm_loss_type KL --task pretrain "
MABSA_PRETRAIN += " ".join(f"--{task}_enabled 1" for task in ("mlm", "mrm", "senti", "anp_generate", "ae_oe"))


def mabsa(script, rate, seed, more=""):
    recipe = f"--num_beams 4 --eval_every 1 --lr {rate} --batch_size 16 --epochs 35 --grad_clip 5 --warmup 0.1"
    start = f"python {script}_training.py --dataset twitter15 info.json {_BART}"
    return f"{start} {recipe} --seed {seed} --checkpoint checkpoint/pytorch_model.bin {more}"


def clip4mc(script):
    return f"torchrun --nproc_per_node=8 train_ddp_{script}.py --use_mask --batch_size 420 --batch_size_val 256"


def affection(project="slide", masked=True):
    family, encoder = {"slide": ("slide", "bert-base-uncased"), "calo": ("affection", "hfl/chinese-bert-wwm-ext")}[
        project
    ]
    stores = {f"{split}_txt_db": f"{family}20_{split.replace('val', 'dev')}.db" for split in ("train", "val", "test")}
    options = LOOP | stores | {"project": project, "pretrained_model_name_or_path": encoder, "model": "unregistered"}
    options |= {"dataset_cls": "x", "eval_dataset_cls": "x-eval", "len_idiom_vocab": 33237, "location_only": False}
    options |= {"use_context": False, "use_focal": False, "max_txt_len": 128, "seed": 77, "adam_epsilon": 1e-8}
    options |= {"train_batch_size": 5000 if masked else 8000, "val_batch_size": 20_000, "grad_norm": 1.0}
    options |= {"gradient_accumulation_steps": 1, "num_train_steps": 18_000, "valid_steps": 1000, "warmup_steps": 800}
    return (
        options | ({"use_unlabeled": False} if masked else {}) | ({"calo_file": "c.xlsx"} if project == "calo" else {})
    )


def affection_command(variant):
    variables = f"NUM_TRAIN_STEPS=10000 VALID_STEPS=100 MODEL=affection-{variant} DROPOUT=0.1 WEIGHT_DECAY=0.01"
    variables += " USE_UNLABELED=1" * ("masked" in variant)
    return f'CUDA_VISIBLE_DEVICES=0 bash docker_train.sh affection "{variables}"'
