import csv

import pytest

from vlp_jax import files
from vlp_jax.errors import UserError


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+1", "@a", " +1", '"=1"', "\uff1d1", "a;=1", "é,\n-", "a-b=c", "", -0.5]
    files.write_text(tmp_path / "t.csv", files.csv_text([cells]))
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.reader(file)
    assert row == ["'=1+1", "'@a", "' +1", '\'"=1"', "'\uff1d1", "a;'=1", "é,\n'-", "a-b=c", "", "-0.5"]


def test_json_keeps_a_path_that_is_not_utf_8(tmp_path):
    files.write_json(tmp_path / "a.json", value := {"folder": b"caf\xe9".decode(errors="surrogateescape")})
    assert files.read_json_object(tmp_path / "a.json") == value


def test_a_later_format_is_refused():
    with pytest.raises(UserError, match="here has model format 2, and this release reads up to 1"):
        files.check_format(files.format_stamp("model", 2), "model", 1, "here")


def test_a_size_in_a_models_config_is_whole_or_unset(tmp_path):
    (path := tmp_path / "config.json").write_text('{"num_hidden_layers": null, "hidden_size": "8", "act": null}')
    assert files.read_options(path) == {"hidden_size": 8, "act": None}
    path.write_text('{"text_config": {"num_attention_heads": "twelve"}}')
    with pytest.raises(UserError, match=r'config\.json: num_attention_heads is "twelve"'):
        files.read_options(path)
