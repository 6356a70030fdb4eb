"""`attnc check --device`: each `compute` on a file's tensors."""

import numpy as np
import pytest
from test_reference import numpy_attention

from harness import attnc, load, report, rounded, save

GFX950 = {"device": "sim:gfx950"}


def tensors(deviation):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 100, 1, 64))
    return {"q": rounded(q * deviation, "bf16"), "k": rounded(k, "bf16"), "v": rounded(v, "bf16")}


def test_each_mode_gets_its_error_and_time(tmp_path):
    given = tensors(1)
    path, right = save(tmp_path / "in", given), numpy_attention(**given)[0]
    found = report("check", input=path, **GFX950)
    assert list(found["modes"]) == ["native", "int8", "fp8", "mxfp4"]
    assert found["score_deviation"] == pytest.approx(1, abs=0.05)
    for compute, mode in found["modes"].items():
        attnc("run", input=path, output=tmp_path / "out", compute=compute, **GFX950)
        error = np.linalg.norm(load(tmp_path / "out")["out"] - right) / np.linalg.norm(right)
        assert mode["error"] == pytest.approx(error, rel=1e-3) and error < mode["limit"]
        assert mode["ms"] > 0 and mode["modelled"]


def test_only_a_named_mode_must_keep_its_limit(tmp_path):
    path = save(tmp_path / "in", tensors(12))
    found = report("check", input=path, **GFX950)
    assert found["modes"]["mxfp4"]["error"] > 0.25 and found["score_deviation"] == pytest.approx(12, rel=0.05)
    assert list(report("check", input=path, compute="mxfp4", status=1, **GFX950)["modes"]) == ["mxfp4"]


def test_a_stored_result_and_a_chip_without_fp8_or_timing(tmp_path):
    given = tensors(1)
    path = save(tmp_path / "in", given | {"out": (1.1 * numpy_attention(**given)[0], "f32")})
    lines = attnc("check", input=path, device="sim:gfx90a").stdout
    assert "stored   error 10.00%" in lines and "fp8      not offered: compute is fp8, but gfx90a" in lines
    assert "int8     error" in lines and " ms" not in lines


def test_what_is_refused(tmp_path):
    given = tensors(1)
    assert "add --device auto" in attnc("check", input=save(tmp_path / "in", given), status=2).stderr
    assert "--input is needed" in attnc("check", status=2, **GFX950).stderr
    path = save(tmp_path / "back", given | {"dout": given["v"]})
    assert "forward attention" in attnc("check", input=path, status=2, **GFX950).stderr


def test_inputs_that_are_not_finite_fail(tmp_path):
    given = tensors(1)
    given["k"][0, 5] = np.nan
    assert "an input holds NaN" in attnc("check", input=save(tmp_path / "in", given), status=1, **GFX950).stderr
