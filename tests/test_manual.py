"""The manual's links lead somewhere, its commands are accepted, and those that can run here give their results.

Made-up files stand in for the user's. Where a command would download a model, it gets a tiny one with random weights.
"""

import contextlib
import functools
import itertools
import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pytest
from huggingface_hub import constants
from starlette.testclient import TestClient

import vlp_jax
from tests.cases import in_turn
from tests.made_up_clip import write_siglip
from tests.manual import PAGES, ROOT, blocks, headings
from tests.published import write_hub_parquet, write_webdataset
from vlp_jax import catalogue, cli, console, main
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data.store import Dataset
from vlp_jax.inference.server import running
from vlp_jax.inference.server.app import make_app
from vlp_jax.jobs import make_job
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.config import split_preset
from vlp_jax.train.distributed import mesh

# A command that has one of these is checked, and not run.
NOT_RUN = {
    r":(base\w*|large)\b": "a published recipe, on the original's files",
    r"google-bert/|coco_captions": "a download",
    r"wandb_project": "a service",
    r"^migrate |RUN/ckpt|LightningDot\.pt": "the original's files, on which tests/migration and tests/weights run",
    r"/data/uniter": "the original's stores",
}
CHECKED_ONLY = ("performance", "scaling", "original-data", "migrating")  # public data sets, clusters, the originals
FOLLOWED = [page for page in PAGES if page not in CHECKED_ONLY and blocks(page)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    text = re.sub(r"`[^`\n]*`|^```.*?^```", "", PAGES[page].read_text(), flags=re.MULTILINE | re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in headings(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\.md\)", PAGES["README"].read_text(), re.M)) == PAGES.keys() - {
        "README"
    }


def write_named(program):
    """A program that begins with a file's name is that file."""
    if named := re.match(r"# (\w+\.py)\n", program):
        Path(named[1]).write_text(program)
    return bool(named)


@pytest.fixture
def is_accepted(tmp_path, monkeypatch):
    """Tells whether a command has known flags and valid settings, without running it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    monkeypatch.setattr(main, "_run", lambda args, overrides: make_job(args.mode, args.config, overrides, args.workdir))

    def accepted(name, *flags):
        if name == "main":
            return main.main(flags) == 0
        with monkeypatch.context() as patch:
            patch.setattr(console, "run_command", lambda command: 0)
            try:
                return cli.main([name, *flags]) == 0
            except SystemExit:  # argparse refuses a flag
                return False

    return accepted


def test_every_command_has_known_flags_and_valid_settings(is_accepted):
    shown = set()
    for block in (block for page in PAGES for block in blocks(page)):
        write_named(block.program)
        for command in block.commands:
            shown.add(command[0])
            assert is_accepted(*command), command
    assert shown == {"main", "prepare", "convert", "export", "index", "search", "serve", "predict", "report", "migrate"}


@pytest.mark.parametrize("command", ["main --config=pretrain --config.stpes=3", "search my-index dog --htlm a.html"])
def test_a_misspelt_command_would_be_noticed(is_accepted, command):
    assert not is_accepted(*command.split())


@pytest.fixture(scope="module")
def own_files(tmp_path_factory, picture, write_video):
    """A folder with the files that the manual's user has."""
    folder, rng = tmp_path_factory.mktemp("user"), np.random.default_rng(0)
    for name in ("photos", "holiday", "videos", "downloads", "npz", "twitter2015", "mvsa_single/images"):
        (folder / name).mkdir(parents=True)

    def write(name, lines):
        (folder / name).write_text("\n".join(lines) + "\n")

    things, feelings = ("dog", "cat", "ball", "tree", "boat"), ("positive", "neutral", "negative")
    for name in ("photo.jpg", "dog.jpg", "beach.jpg", "new.jpg", "lunch.jpg", "holiday/1.jpg"):
        picture(len(name)).save(folder / name)
    texts = [f"a {things[number % 5]} near the {things[number // 5 % 5]}" for number in range(30)]
    for number in range(30):
        for place in ("photos", "mvsa_single/images"):
            picture(number).save(folder / place / f"{number}.jpg")
        boxes = {"boxes": [[0, 0, 9, 9], [5, 5, 20, 30]], "image_w": 64, "image_h": 48}
        np.savez(folder / f"npz/{number}.npz", features=rng.normal(size=(2, 8)), **boxes)
    for name in ("clip.mp4", *(f"{place}/{number}.mp4" for place in ("videos", "downloads") for number in range(12))):
        write_video(folder / name, rng.integers(256, size=(20, 16, 32, 3), dtype=np.uint8), rate=1)
    for number in range(12):
        write(f"downloads/{number}.vtt", ["WEBVTT", "", "00:00:01.000 --> 00:00:15.000", " ".join(texts[number:][:6])])
    write("captions.csv", ["image,caption", *(f"{number}.jpg,{text}" for number, text in enumerate(texts))])
    write("alt.csv", ["file,alt", *(f"{number}.jpg,{text}" for number, text in enumerate(texts))])
    products = (f"{1000 + n},{n}.jpg,{things[n % 5]},{text}" for n, text in enumerate(texts))
    write("catalogue.csv", ["sku,photo,title,description", *products])
    for number, (split, seeds) in enumerate({"train": range(20), "test": range(20, 30)}.items()):
        write_hub_parquet(folder / f"hub-dataset/data/{split}-00000-of-00001.parquet", seeds)
        write_webdataset(folder / f"shards/{number:04d}.tar", seeds)
    write("questions.csv", ["image,question,answer", *(f"{n}.jpg,what is it?,{things[n % 5]}" for n in range(30))])
    write("memes.csv", ["image,text,topic", *(f"{n}.jpg,{text},{things[n % 3]}" for n, text in enumerate(texts))])
    write("ratings.csv", ["image,stars", *(f"{number}.jpg,{1 + number % 5}" for number in range(30))])
    write("clips.csv", ["video,caption", *(f"{number}.mp4,{text}" for number, text in enumerate(texts[:12]))])
    write(
        "posts.csv", ["text,image,sentiment", *(f"{t},photos/{n}.jpg,{feelings[n % 3]}" for n, t in enumerate(texts))]
    )
    aspects = [{"from": 1, "to": 2, "polarity": "POS"}]
    for split, numbers in {"train": range(20), "dev": range(20, 25), "test": range(25, 30)}.items():
        tweets = [{"words": texts[n].split(), "image_id": f"{n}.jpg", "aspects": aspects} for n in numbers]
        write(f"twitter2015/{split}.json", [json.dumps(tweets)])
        write(
            f"mvsa_single/{split}.json",
            [json.dumps([{"id": n, "text": texts[n], "emotion_label": n % 3} for n in numbers])],
        )
    write("idiomLexicon.tsv", ["Idiom\tMaj. Label", *(f"{t}\t{feelings[n % 3]}" for n, t in enumerate(texts[:25]))])
    write("sentences.csv", ["idiom,sentence", *(f"{text},It was {text} again" for text in texts[:25])])
    book, idioms = openpyxl.Workbook(), [f"一{first}千{last}" for first in "日刻诺字落" for last in "金里丈年秋"]
    for row in (("词语", "情感分类", "极性"), *((idiom, "PA", number % 3) for number, idiom in enumerate(idioms))):
        book.active.append(row)
    book.save(folder / "情感词汇本体.xlsx")
    write("chid.jsonl", [json.dumps({"content": "他说#idiom#。", "groundTruth": [idiom]}) for idiom in idioms])
    return folder


@pytest.fixture(scope="module")
def made_before(tmp_path_factory):
    """Holds the runs that pages take for granted, so that each is trained once."""
    return tmp_path_factory.mktemp("runs")


def value_of(flag, flags, default=None):
    """The last value that a command gives to a flag."""
    words = [part for word in flags for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = [value for name, value in itertools.pairwise(words) if name == flag]
    return values[-1] if values else default


def assert_scored(flags, printed):
    """The run or evaluation has saved finite scores."""
    if value_of("--mode", flags) == "check":
        assert "parameters" in printed
        return
    file, preset = split_preset(value_of("--config", flags))
    workdir = Path(value_of("--workdir", flags, f"runs/{Path(file).stem}-{preset or 'demo'}"))
    newest = max(workdir.rglob("eval.json"), key=lambda path: path.stat().st_mtime)
    scores = [score for split in json.loads(newest.read_text()).values() for score in split.values()]
    assert scores
    assert np.isfinite(scores).all()


def assert_prepared(flags, printed):
    if "--dry-run" in flags:
        assert "in train" in printed
    else:
        assert len(Dataset(Path(value_of("--out", flags))).split("train")) >= 5


def assert_indexed(flags, printed):
    assert len(vlp_jax.load(value_of("--out", flags))) >= 1


def assert_ranked(flags, printed):
    scores = [float(score) for score in re.findall(r"^ *\d+ +(-?\d+\.\d+) ", printed, re.MULTILINE)]
    assert len(scores) == min(int(value_of("--top", flags, 10)), len(vlp_jax.load(flags[0])))
    assert scores == sorted(scores, reverse=True)
    if page := value_of("--html", flags):
        assert Path(page).read_text().count("<img") >= len(scores)


def assert_predicted(flags, printed):
    """Each result is a JSON object, or a line of cells."""
    if out := value_of("--out", flags):
        header, *rows = Path(out).read_text(encoding="utf-8-sig").splitlines()
        assert header.startswith("image_id,")
        assert rows
    elif "--json" in flags:
        assert json.loads(printed[printed.index("[\n") :])
    else:
        assert re.search(r"^\S.*\t|^\d+$", printed, re.MULTILINE)
    if plot := value_of("--plot", flags):
        assert Path(plot).stat().st_size > 1000


def assert_reported(flags, printed):
    page = Path(value_of("--out", flags, "report.html")).read_text()
    assert "<svg" in page
    assert 'id="scores"' in page


def assert_exported(flags, printed):
    out = Path(value_of("--out", flags))
    assert "## Licence" in (out / "README.md").read_text()
    if export_format := value_of("--format", flags):
        assert (out / {"onnx": "image.onnx", "sentence-transformers": "modules.json"}[export_format]).is_file()
    else:
        assert load_model(str(out), catalogue.families()).weights


def assert_served(flags, printed):
    assert len(json.loads(printed.splitlines()[-1])) == 10


def answer_one_query(service, access, listener):
    """Stands in for a server that runs until Ctrl-C."""
    print(TestClient(make_app(service, access), "http://localhost").get("/api/search?q=a+dog").text)


def assert_converted(flags, printed):
    assert load_model(flags[1], catalogue.families()).weights


RESULT_CHECKS = {
    "main": assert_scored,
    "prepare": assert_prepared,
    "index": assert_indexed,
    "search": assert_ranked,
    "serve": assert_served,
    "predict": assert_predicted,
    "report": assert_reported,
    "export": assert_exported,
    "convert": assert_converted,
}


class User:
    """Follows a page. What the page takes for granted, such as a run of another page, is made first."""

    def __init__(self, tiny_config, detector, made_before, capsys):
        self.tiny_config = tiny_config
        self.detector = detector
        self.made_before = made_before
        self.capsys = capsys
        self.done = 0

    def follow(self, block):
        for words in block.commands:
            if not self.is_left_out(" ".join(words)):
                self.provide(" ".join(words), words[words.index("--out") + 1] if "--out" in words else None)
                self.run(*words)
                self.done += 1
        if block.program and not write_named(block.program) and not self.is_left_out(block.program):
            self.provide(block.program)
            given = {"frames": np.zeros((2, 16, 32, 3), np.uint8), "began": [True, False], "np": np}
            exec(block.program, given | {"features": np.ones((1, 8)), "boxes": np.ones((1, 4)), "__name__": "example"})
            self.done += 1

    def is_left_out(self, text):
        return any(re.search(pattern, text) for pattern in NOT_RUN)

    def provide(self, text, output=None):
        if output and Path(output).is_dir():
            shutil.rmtree(output)
        if "my-data" in text and output != "my-data" and not Path("my-data").exists():
            self.run("prepare", "captions.csv", "--images", "photos", "--out", "my-data")
        if '.index("photos", "my-index")' in text:
            shutil.rmtree("my-index", ignore_errors=True)
        wanted = re.findall(rf"(?<!workdir=)runs/({'|'.join(catalogue.recipes())})-(\w+)", text)
        if "--mode=eval" in text and "init=" not in text:
            wanted += [(re.search(r"--config=(\w+)", text)[1], "demo")]
        for recipe, preset in wanted:
            if not Path(f"runs/{recipe}-{preset}").exists():
                self.provide_run(recipe, preset)

    def provide_run(self, recipe, preset):
        workdir, saved = Path(f"runs/{recipe}-{preset}"), self.made_before / f"{recipe}-{preset}"
        data = [] if preset == "demo" else self.data_for(recipe)
        if saved.exists():
            shutil.copytree(saved, workdir)
        else:
            self.run("main", f"--config={recipe}:{preset}", *data)
            shutil.copytree(workdir, saved)

    def data_for(self, recipe):
        """With photos, so that the model can be given new ones."""
        if recipe in ("clip4mc", "affection"):
            return []
        source, out = ("twitter2015", "twitter") if recipe.startswith("mabsa") else ("captions.csv", "my-data")
        if not Path(out).exists():
            self.run("prepare", source, "--images", "photos", "--out", out)
        return [f"--config.data.path={out}"]

    def run(self, name, *flags):
        """Runs a command, and checks what it has written or printed."""
        self.capsys.readouterr()
        if name == "main":
            flags = self.made_tiny(list(flags))
        elif name == "prepare" and "--videos" in flags:
            flags = ("clips.csv", *flags[1:], "--frame-size=16x32")
        elif name == "prepare" and flags[0] == "twitter2015":  # The others get the default, from `tiny_hub`.
            flags = (*flags, f"--detector={self.detector}", "--size=64")
        status = main.main(flags) if name == "main" else cli.main([name, *flags])
        printed = "".join(self.capsys.readouterr())
        assert status == 0, (flags, printed)
        RESULT_CHECKS[name](flags, printed)

    def made_tiny(self, flags):
        (config,) = (flag for flag in flags if flag.startswith("--config="))
        file, preset = split_preset(config.removeprefix("--config="))
        if (recipe := Path(file).stem) not in catalogue.recipes():
            return flags
        tiny = self.tiny_config({"steps": 2, "optimizer.warmup_steps": 1}, recipe)
        tiny = [f"--config.{key}={value}" for key, value in tiny.items() if key != "data.path"]
        rest = [flag for flag in flags if flag != config]
        return [f"--config={recipe}", f"--workdir=runs/{recipe}-{preset or 'demo'}", *tiny, *rest]


@pytest.fixture
def tiny_hub(tmp_path, monkeypatch):
    """An offline cache of the hub, with a tiny model under the default one's name."""
    cache, commit = tmp_path / "hub" / f"models--{DEFAULT_MODEL}".replace("/", "--"), "a" * 40
    write_siglip(cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_hub")
@pytest.mark.parametrize(
    "page",
    in_turn(FOLLOWED, always=["README", "tutorial", "shop", "alt-text", "python", "heads", "idioms", "posts", "clips"]),
)
def test_a_page_can_be_followed(page, own_files, made_before, tiny_config, tiny_detr, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(own_files, tmp_path / "home"))
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, 1))
    monkeypatch.setattr(running, "serve", answer_one_query)
    monkeypatch.setattr(running, "listen", lambda host, port: contextlib.nullcontext())
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.syspath_prepend(Path.cwd())
    user = User(tiny_config, tiny_detr, made_before, capsys)
    for block in blocks(page):
        user.follow(block)
    assert user.done
