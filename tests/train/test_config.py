import fnmatch
import itertools
import re
from pathlib import Path

import pytest

from vlp_jax import catalogue
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.main import main
from vlp_jax.nn.block import is_in_block
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.recipes.lightningdot.settings import PretrainSettings
from vlp_jax.train.config import check_settings, declared, read_config
from vlp_jax.train.run_plan import with_steps
from vlp_jax.train.settings import Settings


def settings(spec, **overrides):
    return check_settings(PretrainSettings, read_config(spec, {k.replace("__", "."): v for k, v in overrides.items()}))


def test_base_is_the_published_recipe():
    base = settings("pretrain:base")
    assert base.tasks.shares == {"itm": 16, "mlm": 8, "mrfr": 4, "mrckl": 4}
    assert (base.steps, base.examples_per_pack, base.packs_per_step, base.negatives) == (300_000, 88, 48, "pack")
    assert (base.model.project_dim, base.model.score, base.model.temperature, base.model.cls_concat) == (
        768,
        "dot",
        1,
        "add",
    )
    optimizer = base.optimizer
    assert (optimizer.learning_rate, optimizer.warmup_steps, optimizer.betas) == (5e-5, 10_000, (0.9, 0.98))
    assert (optimizer.clip_norm, optimizer.weight_decay, optimizer.pack_mean_divisor) == (5, 0.01, 8)


@pytest.mark.parametrize("recipe", catalogue.recipes())
@pytest.mark.parametrize("preset", ["demo", "small", "base"])
def test_every_recipe_has_its_presets(recipe, preset):
    found = check_settings(catalogue.recipes()[recipe].settings_type, read_config(f"{recipe}:{preset}", {}))
    demos = {"mabsa": "demo:posts", "clip4mc": "demo:clips", "affection": "demo:idioms"}
    synthetic = demos.get(recipe.partition("_")[0], "demo:shapes")
    synthetic = {"vqa": "demo:questions", "classify": "demo:labels"}.get(recipe.partition("_")[2], synthetic)
    assert (found.recipe, found.data.path) == (recipe, synthetic if preset == "demo" else "")


@pytest.mark.parametrize("recipe", ["uniter_pretrain", "uniter_retrieval", "oscar_caption", "oscar_retrieval"])
def test_the_large_presets_have_bert_larges_size(recipe, make_dataset):
    values = read_config(f"{recipe}:large", {"init": "", "data.path": make_dataset()})
    found = check_settings(catalogue.recipes()[recipe].settings_type, values)
    shapes = shapes_of(catalogue.recipes()[recipe](found, catalogue.recipes()[recipe].starting_model(found).card).model)
    assert sum(shape.size for path, shape in shapes.items() if is_in_block(path)) == 302_309_376


@pytest.mark.parametrize("recipe", catalogue.recipes())
def test_what_a_resumed_run_may_change_names_the_recipes_own_settings(recipe):
    settings_type = catalogue.recipes()[recipe].settings_type
    keys = [key for key, _ in declared(settings_type)]
    free = [fnmatch.filter(keys, pattern) for pattern in settings_type.may_change]
    assert all(free)
    places = {key for key in keys if key.endswith((".path", "_file", ".model")) or key.startswith("decoding.")}
    assert places <= set(itertools.chain(*free))


def test_overrides_take_their_settings_type():
    found = settings(
        "pretrain:small",
        steps="7",
        data__path="2014",
        optimizer__betas="(0.8, 0.9)",
        model__reinit="mlm_head,mrc_head",
        model__cls_concat="",
        same_image_negatives="True",
        epochs="None",
        data__more__vg__path="v",
        data__more__vg__weight="2",
        data__more__cc="{'path': 'c', 'tasks': {'mlm': 3}}",
        tasks="{'itm': 5}",
    )
    assert (found.steps, found.optimizer.betas, found.model.reinit) == (7, (0.8, 0.9), ("mlm_head", "mrc_head"))
    assert (found.model.cls_concat, found.same_image_negatives, found.epochs) == ("none", True, None)
    assert found.mixture == {"main": ("2014", {"itm": 5}), "vg": ("v", {"itm": 10}), "cc": ("c", {"mlm": 3})}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.stpes=3", "config.stpes is not a setting. Did you mean steps?"),
        ("--config.learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("--config.data.pth=x", "config.data.pth is not a setting. Did you mean data.path?"),
        ("--config.optimiser.name=adam", "Did you mean optimizer.name?"),
        ("--config.steps=0", "config.steps='0' is not allowed. It should be greater than or equal to 1."),
        ("--config.steps many", "config.steps='many' is not allowed"),
        ("--config.steps.x=1", "steps has no keys of its own"),
        ("--config.data=x", "config.data is a group of settings"),
        ("--config.precision=fp8", "'auto', 'float32', 'bfloat16' or 'float16'"),
        ("--config.optimizer.learning_rate=nan", "finite"),
        ("--config.tasks={}", "config.tasks are all 0"),
        ("--config.tasks.mrm-nce=1", "config.tasks.mrm-nce needs a cross-encoder"),
        ("--config.lr=1", "Did you mean optimizer.learning_rate?"),
        ("--config.zzz=1", "docs/config.md lists the settings."),
        ("--config.examples_per_pack=1", "no negatives"),
        ("--config.recipe=vilbert", "config.recipe=vilbert is not a recipe"),
        ("--config.model.text.heads=5", "config.model.text.heads=5 does not divide"),
        ("--config.eval_split=dev", "has no split 'dev'"),
        ("--config.data.path=/nowhere", "/nowhere is not a data set"),
        ("--config.init=/nowhere/model.pt", "/nowhere/model.pt does not exist"),
        ("--config.optimizer.freeze=txt", "'txt' matches no parameter"),
        ("--config=pretrain:small", "config.data.path is not set"),
        ("--config=pretrain:smal", "Did you mean small?"),
        ("--config=configs/pretrian.py", "Did you mean pretrain?"),
        ("--mode=eval", "has no checkpoint to evaluate"),
        ("--config=uniter_retrieval --config.hard_neg_size=2", "Raise config.negative_size"),
        ("--config=retrieval --config.data.generated.weight=0.1", "Set config.data.generated.path"),
        ("--config=retrieval --config.tasks.mlm=1", "config.tasks is not a setting"),
        ("--steps=3", "--steps is not a flag"),
    ],
)
def test_a_fault_is_one_message_and_status_2(flags, message, tmp_path, capsys):
    assert main(["--config=pretrain", f"--workdir={tmp_path}", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_fault_in_a_config_file_names_its_line(tmp_path, capsys):
    (tmp_path / "mine.py").write_bytes(b"\xef\xbb\xbfdef get_config():\r\n    return undefined\r\n")
    assert main([f"--config={tmp_path / 'mine.py'}"]) == 2
    assert "mine.py, line 2: NameError" in capsys.readouterr().err


def test_a_checkouts_path_finds_the_shipped_config_unless_that_file_is_there(tmp_path, monkeypatch, messages):
    monkeypatch.chdir(tmp_path)
    assert read_config("configs/retrieval.py:base", {}) == read_config("retrieval:base", {})
    assert "the one that comes with vlp-jax" in messages.text
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/retrieval.py").write_text("def get_config(): return {'seed': 7}")
    assert read_config("configs/retrieval.py", {}) == {"seed": 7}
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_config("~/configs/retrieval.py", {}) == {"seed": 7}
    (tmp_path / "theirs.json").write_text("{}")
    for spec, message in (("mine/retrieval.py", "neither a file"), ("theirs.json", "vlp-jax migrate")):
        with pytest.raises(UserError, match=message):
            read_config(spec, {})


@pytest.mark.parametrize(
    ("recipe", "key", "value"), [("retrieval", "score", "dot"), ("clip4mc", "normalisation", "minecraft")]
)
def test_evaluation_names_an_option_that_only_training_applies(tiny_settings, messages, recipe, key, value):
    trained = tiny_settings({}, recipe)
    card = catalogue.recipes()[recipe].starting_model(trained).card
    catalogue.recipes()[recipe](trained, card)
    assert "is not used" not in messages.text
    catalogue.recipes()[recipe](tiny_settings({f"model.{key}": value}, recipe), card)
    assert f"config.model.{key}={value} is not used" in messages.text


def test_the_manual_lists_every_setting_and_no_other():
    manual = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    listed = set(re.findall(r"^\| `([\w.]+)` \|", manual.partition("## Settings")[2], re.MULTILINE))
    settings = [setting for recipe in catalogue.recipes().values() for setting in declared(recipe.settings_type)]
    keys = {re.sub(r"^model\.(text|image)\.", "model.TOWER.", key) for key, _ in settings}
    assert listed == {re.sub(r"(NAME\.tasks)\..*", r"\1", key) for key in keys}
    assert all(field.description in manual for _, field in settings)


@pytest.mark.parametrize(("examples", "steps", "eval_every"), [(16, 30, 5), (400, 300, 50), (4, 30, 5)])
def test_few_examples_are_trained_for_the_fewest_steps_with_as_many_evaluations(examples, steps, eval_every):
    settings = Settings(recipe="any", epochs=6, eval_every_epochs=1, min_steps=30, examples_per_pack=8)
    settings = with_steps(settings, [Source("loss", "main", range(examples), weight=1)])
    assert (settings.steps, settings.eval_every) == (steps, eval_every)


def test_a_flag_wins_over_the_preset_setting_that_would_decide_it():
    flags = {"steps": 5, "eval_every": 2, "optimizer.warmup_steps": 1}
    found = read_config("retrieval:base", flags)
    assert (found["epochs"], found["eval_every_epochs"], found["optimizer"]["warmup_fraction"]) == (None, None, None)
    assert read_config("retrieval:base", flags | {"epochs": 2})["epochs"] == 2
