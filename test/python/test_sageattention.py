"""attnc.sageattention: what each of that library's arguments means."""

import pytest
from oracle import BACKEND, DEVICE, error, expected, integers, leaves, normal, spans, torch
from test_low_bit_calls import assert_quantised, inputs

import attnc.torch
from attnc import sageattention as sage


def heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def top_left(q, k):
    return torch.ones(q.shape[-3], k.shape[-3], dtype=torch.bool, device=DEVICE).tril()


@pytest.mark.parametrize(
    "function", [sage.sageattn, sage.sageattn_qk_int8_pv_fp8_cuda, sage.sageattn_qk_int8_pv_fp8_cuda_sm90]
)
def test_both_layouts_and_the_lse_of_the_unsmoothed_keys(function):
    q, k, v = inputs()
    out, lse = function(*heads_first(q, k + 4, v), sm_scale=0.1, return_lse=True)
    right, right_lse = expected(q, k + 4, v, scale=0.1)
    assert_quantised(out.transpose(1, 2), right)
    assert out.is_contiguous() and lse.dtype == torch.float32 and (lse - right_lse).abs().max() < 0.05
    assert torch.equal(function(q, k + 4, v, "NHD", sm_scale=0.1), out.transpose(1, 2))


@pytest.mark.parametrize("lengths", [(70, 150), (150, 70)])
def test_the_causal_mask_is_top_left(lengths):
    q, k, v = inputs(*lengths)
    assert_quantised(sage.sageattn(q, k, v, "NHD", True), expected(q, k, v, keep=top_left(q, k))[0])


def test_it_takes_the_keywords_of_sdpa_and_compiles():
    (q, k, v), mask = inputs(), normal(1, 1, 70, 150) > 0

    def attend(*qkv):
        return sage.sageattn(*heads_first(*qkv), attn_mask=mask, scale=0.1, dropout_p=0.0, enable_gqa=True)

    out = torch.compile(attend, fullgraph=True, backend=BACKEND)(q, k, v)
    assert_quantised(out.transpose(1, 2), expected(q, k, v, scale=0.1, keep=mask)[0])
    assert torch.equal(out, attend(q, k, v))


@pytest.mark.parametrize("is_square", [False, True])
def test_packed_sequences_are_top_left_too(is_square):
    q, k, v = (x[0] for x in inputs(70, 70 if is_square else 150))
    of_q = integers(0, 30, 70)
    of_k = of_q if is_square else integers(0, 130, 150)
    pairs = zip(spans(of_q), spans(of_k), strict=True)
    right = torch.cat([expected(q[i], k[j], v[j], keep=top_left(q[i], k[j]))[0] for i, j in pairs])
    assert_quantised(sage.sageattn_varlen(q, k, v, of_q, of_k, 40, 130, True), right)


@pytest.mark.parametrize("function", [sage.sageattn_qk_int8_pv_fp16_cuda, sage.sageattn_qk_int8_pv_fp16_triton])
@pytest.mark.parametrize(("chip", "compute"), [("gfx942", None), ("gfx1100", "int8")])
def test_values_of_16_bits_stay_so(function, chip, compute, monkeypatch):
    monkeypatch.setenv("ATTNC_DEVICE", f"sim:{chip}")
    q, k, v = (x.cpu() for x in inputs())
    out = function(q, k, v, "NHD")
    assert torch.equal(out, attnc.torch.attention(q, k, v, compute=compute))
    assert error(out.to(DEVICE), expected(*inputs())[0]) < 1.5e-2  # FP8 values alone would lose 2.6e-2


def test_sageattention_3_is_mxfp4(monkeypatch):
    q, k, v = (x.cpu() for x in heads_first(*inputs()))
    with pytest.raises(attnc.Error, match="compute is mxfp4, but gfx942 has no"):
        sage.sageattn3_blackwell(q, k, v)
    monkeypatch.setenv("ATTNC_DEVICE", "sim:gfx950")
    assert 7e-2 < error(sage.sageattn3_blackwell(q, k, v).transpose(1, 2).to(DEVICE), expected(*inputs())[0]) < 0.25
    with pytest.raises(attnc.Error, match="is_causal with unequal lengths"):
        sage.sageattn3_blackwell(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_layout": "BHSD"},
        {"qk_quant_gran": "per_row"},
        {"pv_accum_dtype": "fp64"},
        {"smooth_k": False},
        {"smooth_v": True},
        {"dropout_p": 0.1},
        {"window_size": (8, 0)},
        {"scale": 0.1, "sm_scale": 0.2},
    ],
    ids=str,
)
def test_refusals_name_the_option(options):
    with pytest.raises(attnc.Error, match=next(iter(options))):
        sage.sageattn_qk_int8_pv_fp8_cuda(*heads_first(*inputs()), **options)


def test_gradients_are_refused():
    with pytest.raises(attnc.Error, match="q requires a gradient, but SageAttention has no backward pass"):
        sage.sageattn(*leaves(*inputs()), "NHD")
