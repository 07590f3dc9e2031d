"""Oscar's commands of VQA, GQA and pre-training: the published ones, their other flags, and runs on made-up files."""

import functools
import json
import pickle
import shlex
from pathlib import Path

import pytest

from tests.data.oscar_files.conftest import CHECKPOINT, EXPECTED, SAMPLES, open_pairs
from tests.migration import published as p
from tests.migration.test_published import LARGE, differences
from vlp_jax import catalogue
from vlp_jax.main import main
from vlp_jax.train.distributed import mesh
from vlp_jax.weights.convert import Hints, convert

RECORDED = CHECKPOINT.parents[1] / "vqa"  # a model that the original trained, with its data and its score
MOUNTS = [f"--mount=datasets={SAMPLES}", f"--mount=corpus={SAMPLES / 'corpus'}", f"--mount=models/base={CHECKPOINT}"]


def listed(migrated, kind):
    """Return the names of each split's files of one kind."""
    splits = json.loads(Path(migrated["data.path"]).read_text())["splits"]
    return {split: [Path(path).name for path in files[kind]] for split, files in splits.items()}


# The presets take bfloat16 on an accelerator, leave a linear classifier unstated, and score a test split.
STATED = {"precision": "float32", "model.cls_hidden_scale": 0, "final_splits": ()}


@pytest.mark.parametrize(
    ("preset", "command", "expected"),
    [("base", p.OSCAR_VQA, {}), ("base_gqa", p.OSCAR_GQA, {}), ("large", p.OSCAR_VQA_LARGE, dict.fromkeys(LARGE))],
)
def test_the_published_question_answering(migrate, preset, command, expected):
    for words in (command, command.replace("-j 4", "-j4").split()[2:]):
        migrated = migrate("oscar", words, ours=["--gpus", 8])
        assert differences(migrated, f"oscar_vqa:{preset}") == STATED | expected
        assert migrated["data.workers"] == 4


def test_the_published_pre_training(migrate):
    migrated = migrate("oscar", p.OSCAR_PRETRAIN)
    # The preset has the script's default batch, and validates while it trains.
    expected = {"precision": "float32", "examples_per_pack": 1, "eval_every": 0, "model.use_img_layernorm": True}
    assert differences(migrated, "oscar_pretrain:base") == expected
    assert "each GPU had one example" in migrated.said
    assert migrated["data.path"] == str(Path("corpus/corpus.yaml").absolute())
    vanilla = migrate("oscar", f"{p.OSCAR_PRETRAIN} --textb_sample_mode 0 --texta_false_prob 0.0")
    assert (vanilla["textb_sample_mode"], vanilla["texta_false_prob"]) == (0, 0)


def test_pre_training_with_an_extra_corpus_and_accumulation(migrate):
    flags = "--textb_sample_mode 2 --extra_dataset_file big.yaml --extra_textb_sample_mode 1 --extra_loss_weight 0.75"
    migrated = migrate("oscar", f"{p.OSCAR_PRETRAIN} {flags} --train_batch_size 96 --gradient_accumulation_steps 4")
    assert [migrated[f"data.more.extra.{key}"] for key in ("weight", "textb_sample_mode")] == [3, 1]
    assert (migrated.batch, migrated["checkpoint_every"], migrated["log_every"]) == ((3, 32, 32), 2500, 25)


def test_the_flags_that_change_how_the_corpus_is_read(migrate):
    migrated = migrate("oscar", f"{p.OSCAR_PRETRAIN} --use_gtlabels 0 --chunk_start_id 1 --chunk_end_id 2", ours=MOUNTS)
    texts = [text for _, text in open_pairs(migrated["data.path"]).captions()]
    assert texts == [row["text"] for row in EXPECTED["corpus detected chunk 1"]]
    assert json.loads(Path(migrated["data.path"]).read_text())["use_gtlabels"] is False


def test_pre_training_from_scratch_keeps_the_sizes_and_the_vocabulary(migrate):
    migrated = migrate("oscar", f"{p.OSCAR_PRETRAIN} --from_scratch --model_name_or_path bert-large-uncased")
    assert (migrated["init"], migrated["tokenizer"]) == ("", "google-bert/bert-large-uncased")
    assert (migrated["model.layers"], migrated["model.width"]) == (24, 1024)


def test_train_and_val_are_joined_unless_their_joint_files_are_there(migrate):
    migrated = migrate("oscar", p.OSCAR_VQA_LARGE)
    assert listed(migrated, "questions")["train"] == ["train2014_qla_mrcnn.json", "val2014_qla_mrcnn.json"]
    assert listed(migrated, "features")["train"] == ["train_img_frcnn_feats.pt", "val_img_frcnn_feats.pt"]
    assert "val is trained on too" in migrated.said
    Path("datasets/vqa/2k").mkdir(parents=True)
    Path("datasets/vqa/2k/train+val2014_qla_mrcnn.json").touch()
    assert listed(migrate("oscar", p.OSCAR_VQA_LARGE), "questions")["train"] == ["train+val2014_qla_mrcnn.json"]


@pytest.mark.parametrize(
    ("command", "questions", "features"),
    [
        (
            f"{p.OSCAR_VQA} --use_vg --use_vg_dev --do_test_dev",
            ["train2014_vg_qla_mrcnn.json", "vg_qla_mrcnn.json", "test-dev2015_qla_mrcnn.json"],
            ["train+val_img_frcnn_feats.pt", "train+val_img_frcnn_feats.pt", "test-dev2015_img_frcnn_feats.pt"],
        ),
        (
            f"{p.OSCAR_VQA} --data_label_type faster --img_feat_format tsv --img_feat_dir big",
            ["train2014_qla.json", "val2014_qla.json"],
            ["train_img_frcnn_feats.tsv", "val_img_frcnn_feats.tsv"],
        ),
        (
            f"{p.OSCAR_GQA} --do_test_dev --do_test",
            [f"gqa_{name}.json" for name in ("all_qla_train", "bal_qla_val", "all_qla_testdev", "all_qla_submission")],
            ["gqa_img_frcnn_feats.pt"] * 4,
        ),
    ],
)
def test_the_flags_choose_the_files_as_in_the_original(migrate, command, questions, features):
    migrated = migrate("oscar", command)
    assert [name for (name,) in listed(migrated, "questions").values()] == questions
    assert [name for (name,) in listed(migrated, "features").values()] == features
    assert list(migrated["final_splits"]) == list(listed(migrated, "questions"))[2:]


@pytest.mark.parametrize("command", [p.OSCAR_VQA, p.OSCAR_GQA])
def test_an_evaluation_reads_the_model_in_the_output_folder(migrate, command):
    command = command.replace("--do_train", "--do_eval --do_test")
    for words in (command, command.split()[2:]):
        migrated = migrate("oscar", words)
        assert (migrated["init"], migrated["eval_split"]) == (str(Path("results").absolute()), "test")
        assert list(listed(migrated, "questions")) == ["val", "test"]
        assert migrated.said.endswith("--mode=eval")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python oscar/run_nlvr.py -j 4 --do_train", "does not support. The recipe uniter_classify"),
        (f"{p.OSCAR_VQA} --img_feature_dim 2048", "Features without their boxes are not supported"),
        (f"{p.OSCAR_VQA} --do_train_val", "the original trains twice"),
        (f"{p.OSCAR_VQA} --adjust_dp", "A change of dropout in mid-run is not supported"),
        (f"{p.OSCAR_GQA} --loss_type bce", "It crashes the original too"),
        (f"{p.OSCAR_PRETRAIN} --train_batch_size 12", "Give a multiple of 1 (gradient_accumulation_steps) x 8 GPU(s)"),
    ],
)
def test_what_is_not_supported_is_refused_plainly(refusal, command, message):
    assert message in refusal("oscar", command)


TINY = "--model_name_or_path models/base --max_seq_length 24 --max_img_seq_length 4 --img_feature_dim 22 "
TINY += "--learning_rate 1e-2 --drop_out 0"
STEPS = "--max_steps 12 --logging_steps 6 --per_gpu_train_batch_size 4 -j 0"


@pytest.fixture
def run(monkeypatch):
    """A function that runs the command that `migrate` printed last, and returns the run's folder."""
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, 1))

    def run_printed(migrated, *more):
        assert main([*shlex.split(migrated.said.rpartition("python -m vlp_jax.main")[2]), *more]) == 0
        return Path("runs") / migrated.path.stem

    return run_printed


def training_losses(workdir):
    events = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [event["train/loss"] for event in events if "train/loss" in event]


@pytest.mark.slow
def test_the_printed_command_pre_trains_on_the_originals_corpus(migrate, run):
    flags = f"{TINY} --img_layer_norm_eps 0.02 --max_iters 30 --log_period 15 --num_workers 0 --textb_sample_mode 2"
    workdir = run(
        migrate("oscar", f"{p.OSCAR_PRETRAIN} {flags}", ours=[*MOUNTS, "--gpus=1"]), "--config.data.held_out=0.3"
    )
    first, last = training_losses(workdir)[-2:]
    assert last < first
    assert "contrast/acc" in json.loads((workdir / "eval.json").read_text())["val"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "folder"), [(f"{p.OSCAR_VQA} --do_test", "vqa/2k"), (f"{p.OSCAR_GQA} --do_test", "GQA/0.4true")]
)
def test_the_printed_command_trains_and_answers_the_test_questions(migrate, run, command, folder):
    migrated = migrate("oscar", f"{command} {TINY} {STEPS}", ours=MOUNTS)
    listing = Path(migrated["data.path"])  # The sample's val has its features as a TSV.
    listing.write_text(listing.read_text().replace("val_img_frcnn_feats.pt", "val_img_frcnn_feats.tsv"))
    workdir = run(migrated, "--config.log_every=6")
    first, last = training_losses(workdir)[-2:]
    assert last < first
    assert "acc" in json.loads((workdir / "eval.json").read_text())["val"]
    (results,) = workdir.rglob("test_results.json")
    ids = [int(entry["question_id"]) for entry in json.loads(results.read_text())]
    assert ids == [row["id"] for row in EXPECTED[f"{folder} test"]]


@pytest.mark.slow
def test_the_printed_evaluation_gives_the_originals_score(migrate, run):
    saved = RECORDED / "best-0/training_args.bin"
    flags = [f"--{name}={RECORDED / 'data'}" for name in ("data_dir", "txt_data_dir")]
    flags += [f"--label_file={RECORDED / 'data/trainval_ans2label.pkl'}", f"--output_dir={saved.parent}", "--do_eval"]
    trained = migrate("oscar", flags, ours=[saved])
    lengths = [f"--max_seq_length={trained['model.max_seq_length']}", f"--max_img_seq_length={trained['data.max_bb']}"]
    workdir = run(migrate("oscar", ["run_vqa.py", "--data_label_type=mask", *flags, *lengths]))
    expected = 100 * json.loads((RECORDED / "meta.json").read_text())["score"]
    assert json.loads((workdir / "eval.json").read_text())["val"]["acc"] == pytest.approx(expected)


def test_a_converted_models_answers_follow_the_entries_of_their_file(tmp_path):
    numbers = dict(zip("abcdefg", (3, 0, 6, 1, 5, 2, 4), strict=True))
    (tmp_path / "ans2label.pkl").write_bytes(pickle.dumps(numbers))
    model = convert(str(RECORDED / "best-0"), catalogue.families(), Hints(answers=tmp_path / "ans2label.pkl"))
    assert list(model.card.config["answering"]["answers"]) == list("abcdefg")
