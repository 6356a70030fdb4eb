"""The fp64 reference against NumPy, and the check against planted errors."""

import numpy as np
import pytest

from harness import attnc, normal_qkv, report, rounded, save


def numpy_attention(q, k, v, causal=False, scale=None):
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        scores = np.where(np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None])
    return np.einsum("bhij,bjhd->bihd", weights, v), lse


class Case:
    """Inputs and NumPy's results, which a test may spoil before it asks for the verdict."""

    def __init__(self, folder, dtype="bf16", causal=True, scale=None, seq_q=150, seq_k=140, **shape):
        self.path, self.dtype, self.options = folder / "case.safetensors", dtype, {"causal": causal, "scale": scale}
        self.inputs = {name: rounded(x, dtype) for name, x in normal_qkv(seq_q, seq_k, **shape).items()}
        self.out, self.lse = numpy_attention(**self.inputs, **self.options)

    def write(self):
        return save(self.path, self.inputs | {"out": (self.out, "f32"), "lse": (self.lse, "f32")}, self.dtype)

    def judge(self, status=0, **options):
        return report("check", input=self.write(), status=status, **self.options, **options)["check"]

    def complaint(self, **options):
        return attnc("check", input=self.write(), status=1, **self.options, **options).stderr


@pytest.mark.parametrize(
    "shape",
    [
        {"causal": False},
        {"seq_q": 70, "seq_k": 200, "batch": 2, "heads": 6, "kv_heads": 2},
        {"seq_q": 200, "seq_k": 70, "dtype": "fp16", "head_dim": 64, "v_head_dim": 256},
        {"scale": -2.0, "heads": 2},
        {"scale": 0.0},
        {"seq_q": 1, "seq_k": 1},
    ],
)
def test_reference_agrees_with_numpy(tmp_path, shape):
    verdicts = Case(tmp_path, **shape).judge()
    assert verdicts["out"]["worst_row_error"] < 1e-7  # what storing the result as f32 costs
    assert verdicts["lse"]["error"] < 1e-3


def test_every_16_bit_value_is_read_right(tmp_path):
    """With one key the output is its value. Each sample holds one binade, so that no row drowns another."""
    codes = np.arange(1 << 16, dtype=np.uint32)
    values = {"bf16": (codes << 16).view(np.float32), "fp16": codes.astype(np.uint16).view(np.float16)}
    for dtype, v in values.items():
        v = v[np.isfinite(v)].reshape(-1, 1, 1, 128)
        path = save(tmp_path / "all.safetensors", {"q": 0 * v, "k": 0 * v, "v": v, "out": (v, "f32")}, dtype)
        assert report("check", input=path)["check"]["out"]["error"] == 0


@pytest.mark.parametrize(
    ("dtype", "mode", "limit"), [("fp16", None, 1e-3), ("bf16", None, 6e-3), ("bf16", "truncate", 1e-2)]
)
def test_limit_on_the_whole_tensor(tmp_path, dtype, mode, limit):
    case = Case(tmp_path, dtype)
    right = case.out
    case.out = right * (1 + 0.98 * limit)
    assert case.judge(round=mode)["out"]["error"] == pytest.approx(0.98 * limit, rel=1e-3)
    case.out = right * (1 + 1.02 * limit)
    assert not case.judge(status=1, round=mode)["out"]["passed"]


@pytest.mark.parametrize("pick", [np.argmin, np.argmax])
def test_limit_on_one_row(tmp_path, pick):
    """A row is measured against its own norm or the mean row's, whichever is larger."""
    case = Case(tmp_path, causal=False, seq_q=400)
    norms = np.linalg.norm(case.out[0, :, 0], axis=-1)
    row = pick(norms)
    allowed = 5 * 6e-3 * max(norms[row], norms.mean())
    case.out[0, row, 0, 5] += 0.98 * allowed
    assert case.judge()["out"]["passed"]
    case.out[0, row, 0, 5] += 0.04 * allowed
    assert case.judge(status=1)["out"]["error"] < 6e-3
    assert f"out is beyond its limit, and worst at [0,{row},0]" in case.complaint()


def test_limit_on_lse(tmp_path):
    case = Case(tmp_path, scale=50.0)
    allowed = 0.02 + 1e-5 * abs(case.lse[0, 0, 99])
    assert allowed > 0.04
    case.lse[0, 0, 99] += 0.95 * allowed
    assert case.judge()["lse"]["passed"]
    case.lse[0, 0, 99] += 0.1 * allowed
    assert "lse is beyond its limit, and worst at [0,0,99]" in case.complaint()


@pytest.mark.parametrize(("row", "value"), [(3, -3e38), (3, np.inf), (99, -np.inf), (99, np.nan)])
def test_lse_is_minus_infinity_just_where_no_key_is_seen(tmp_path, row, value):
    case = Case(tmp_path)
    case.lse[0, 0, row] = value
    assert not case.judge(status=1)["lse"]["passed"]


@pytest.mark.parametrize(("row", "value"), [(3, 1e-30), (99, np.inf), (99, np.nan)])
def test_one_bad_output_value(tmp_path, row, value):
    case = Case(tmp_path)
    case.out[0, row, 0, 17] = value
    assert f"at [0,{row},0" in case.complaint()


def test_averaging_the_values_does_not_pass(tmp_path):
    case = Case(tmp_path, causal=False)
    case.out[:] = case.inputs["v"].mean(axis=1, keepdims=True)
    assert case.judge(status=1)["out"]["error"] > 0.9


def test_mask_that_is_off_by_one_does_not_pass(tmp_path):
    case = Case(tmp_path)
    case.out, _ = numpy_attention(case.inputs["q"], case.inputs["k"][:, :-1], case.inputs["v"][:, :-1], causal=True)
    assert not case.judge(status=1)["out"]["passed"]


def test_nan_in_an_input_is_blamed_on_the_input(tmp_path):
    case = Case(tmp_path)
    case.inputs["k"][0, 5, 0, 0] = np.nan
    assert "an input holds NaN" in case.complaint()


def test_sample_is_stated_and_reaches_every_head(tmp_path):
    case = Case(tmp_path, causal=False, heads=4, kv_heads=2)
    verdict = case.judge(check_rows=60)["out"]
    assert verdict["rows"] == 600 and 60 <= verdict["rows_checked"] <= 70 and verdict["error"] < 1e-7
    assert "on a sample of" in attnc("check", input=case.path, check_rows=60).stdout
    right = case.out
    for head in range(4):
        case.out = right.copy()
        case.out[0, 1:-1, head] *= 2
        assert not case.judge(status=1, check_rows=60)["out"]["passed"]


def test_nan_outside_the_sample_is_found(tmp_path):
    case = Case(tmp_path)
    case.out[0, 1:-1, 0, 0] = np.nan
    assert case.judge(status=1, check_rows=1)["out"]["nans"] == 148
