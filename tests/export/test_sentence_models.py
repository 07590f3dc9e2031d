"""An exported text tower gives the model's vectors in sentence-transformers."""

import numpy as np
import pytest

import vlp_jax
from vlp_jax import cli

pytestmark = pytest.mark.torch
WITH_SHORTCUT = "lightningdot on siglip"


@pytest.mark.parametrize(
    "sort", ["clip", "siglip", WITH_SHORTCUT, "lightningdot on clip", "clip4mc", "clip4mc on siglip"]
)
def test_the_folder_gives_the_models_vectors(sort, dual_encoder, texts, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, out = dual_encoder(sort), tmp_path / "out"
    assert cli.main(["export", model, "--format", "sentence-transformers", "--out", str(out)]) == 0
    has_code = sort == WITH_SHORTCUT
    assert ("trust_remote_code" in (out / "README.md").read_text()) == has_code
    theirs = SentenceTransformer(str(out), device="cpu", trust_remote_code=has_code)
    expected = vlp_jax.load(model).embed_texts(texts)
    np.testing.assert_allclose(theirs.encode(texts), expected, atol=1e-4)
    np.testing.assert_allclose(theirs.encode(texts[:1]), expected[:1], atol=1e-4)

    theirs.save(str(tmp_path / "again"))  # as after training it further there
    again = SentenceTransformer(str(tmp_path / "again"), device="cpu", trust_remote_code=has_code)
    np.testing.assert_allclose(again.encode(texts), expected, atol=1e-4)
