"""attnc.flash_attn and attnc.aiter: the peers' signatures, and what each argument means."""

import inspect

import pytest
from oracle import assert_close, assert_lse, expected, expected_packed, inputs, integers, normal, torch

import attnc
from attnc import aiter, fla, flash_attn, flash_mla, sageattention

# Of flash-attn 2.8.4, AITER of August 2026, FlashMLA of April 2026, flash-linear-attention 0.6.2, and SageAttention
# 2.2 and 3.
OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None"
    " deterministic=False return_attn_probs=False"
)
PACKED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale k_descale v_descale"
FP8_OPTIONS = "causal=False window_size=(-1,-1,0) softmax_scale=None sink_ptr=None"
MLA = "q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens max_seqlen_q"
MLA_PACKED = "cu_seqlens_qo cu_seqlens_kv max_seqlen_qo max_seqlen_kv"
MLA_OPTIONS = "dropout_p=0.0 softmax_scale=None causal=False deterministic=False is_varlen=True"
SAGE = "q k v tensor_layout='HND' is_causal=False qk_quant_gran='per_thread' sm_scale=None pv_accum_dtype"
SIGNATURES = {
    sageattention.sageattn: "q k v tensor_layout='HND' is_causal=False sm_scale=None return_lse=False **kwargs",
    sageattention.sageattn_varlen: f"q k v {PACKED} is_causal=False sm_scale=None smooth_k=True **kwargs",
    sageattention.sageattn_qk_int8_pv_fp8_cuda: f"{SAGE}='fp32+fp16' smooth_k=True smooth_v=False return_lse=False"
    " **kwargs",
    sageattention.sageattn_qk_int8_pv_fp8_cuda_sm90: f"{SAGE}='fp32+fp32' smooth_k=True return_lse=False **kwargs",
    sageattention.sageattn_qk_int8_pv_fp16_cuda: f"{SAGE}='fp32' smooth_k=True smooth_v=False return_lse=False"
    " **kwargs",
    sageattention.sageattn_qk_int8_pv_fp16_triton: "q k v tensor_layout='HND' quantization_backend='triton'"
    " is_causal=False attn_mask=None sm_scale=None smooth_k=True return_lse=False **kwargs",
    sageattention.sageattn3_blackwell: "q k v attn_mask=None is_causal=False per_block_mean=True **kwargs",
    flash_attn.flash_attn_func: f"q k v {OPTIONS}",
    flash_attn.flash_attn_kvpacked_func: f"q kv {OPTIONS}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv {OPTIONS}",
    flash_attn.flash_attn_varlen_func: f"q k v {PACKED} {OPTIONS} block_table=None",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q kv {PACKED} {OPTIONS}",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {OPTIONS}",
    flash_attn.flash_attn_with_kvcache: "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None"
    " cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False"
    " window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
    aiter.flash_attn_fp8_pertensor_func: f"q k v {DESCALES} {FP8_OPTIONS}",
    aiter.flash_attn_varlen_fp8_pertensor_func: f"q k v {DESCALES} {PACKED} min_seqlen_q=0 logits_soft_cap=0.0"
    f" {FP8_OPTIONS}",
    aiter.mha_batch_prefill_func: "q k v cu_seqlens_q kv_indptr kv_page_indices max_seqlen_q max_seqlen_k dropout_p=0.0"
    " softmax_scale=None logits_soft_cap=0.0 causal=False window_size=(-1,-1) alibi_slopes=None deterministic=False"
    " return_lse=False return_attn_probs=False out=None kv_last_page_lens=None block_table=None seqlen_k=None"
    " q_descale=None k_descale=None v_descale=None kv_block_descale=None sink_ptr=None sink_size=0",
    aiter.unified_attention: "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal"
    f" window_size block_table softcap {DESCALES} q_scales=None alibi_slopes=None output_scale=None qq_bias=None"
    " sinks=None shuffled_kv_cache=False skip_reduce=False",
    aiter.flash_attn_func: "q k v dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1,0) bias=None"
    " alibi_slopes=None deterministic=True return_lse=False return_attn_probs=False how_v3_bf16_cvt=1"
    " cu_seqlens_q=None cu_seqlens_kv=None sink_ptr=None num_splits=0",
    aiter.flash_attn_varlen_func: f"q k v {PACKED} min_seqlen_q=0 dropout_p=0.0 softmax_scale=None logits_soft_cap=0.0"
    " causal=False window_size=(-1,-1,0) bias=None alibi_slopes=None deterministic=False return_lse=False"
    " return_attn_probs=False how_v3_bf16_cvt=1 block_table=None out=None cu_seqlens_q_padded=None"
    " cu_seqlens_k_padded=None sink_ptr=None",
    aiter.mla_decode_fwd: f"{MLA} page_size=1 nhead_kv=1 sm_scale=None logit_cap=0.0 num_kv_splits=None"
    " num_kv_splits_indptr=None work_meta_data=None work_indptr=None work_info_set=None reduce_indptr=None"
    " reduce_final_map=None reduce_partial_map=None q_scale=None kv_scale=None intra_batch_mode=False"
    " return_logits=False return_lse=False g_kv_indptr=None cp_world_size=1 cp_rank=0 causal=True",
    aiter.mla_prefill_fwd: f"{MLA} sm_scale=None logit_cap=0.0 num_kv_splits=None",
    flash_mla.get_mla_metadata: "*args **kwargs",
    flash_mla.flash_mla_with_kvcache: "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata"
    " num_splits=None softmax_scale=None causal=False is_fp8_kvcache=False indices=None attn_sink=None"
    " extra_k_cache=None extra_indices_in_kvcache=None topk_length=None extra_topk_length=None",
    flash_mla.flash_mla_sparse_fwd: "q kv indices sm_scale d_v=512 attn_sink=None topk_length=None",
    flash_mla.flash_attn_varlen_func: f"q k v {MLA_PACKED} {MLA_OPTIONS}",
    flash_mla.flash_attn_varlen_kvpacked_func: f"q kv {MLA_PACKED} head_dim_qk {MLA_OPTIONS}",
    flash_mla.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen head_dim_qk {MLA_OPTIONS}",
    fla.chunk_gated_delta_rule: "q k v g beta scale=None initial_state=None output_final_state=False"
    " use_qk_l2norm_in_kernel=False use_beta_sigmoid_in_kernel=False allow_neg_eigval=False state_v_first=False"
    " cu_seqlens=None cu_seqlens_cpu=None chunk_indices=None cp_context=None return_intermediate_states=False"
    " disable_recompute=False use_graph=False max_num_seqs=None **rest",
    fla.fused_recurrent_gated_delta_rule: "q k v g=None gk=None gv=None beta=None scale=None initial_state=None"
    " output_final_state=False use_qk_l2norm_in_kernel=False use_gate_in_kernel=False A_log=None dt_bias=None"
    " use_beta_sigmoid_in_kernel=False allow_neg_eigval=False state_v_first=False cu_seqlens=None **rest",
}
OFFSETS = integers(0, 0, 30, 50), integers(0, 5, 45, 90)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: f"{function.__module__}.{function.__name__}")
def test_arguments_have_the_peers_order_and_defaults(function):
    positional = [each for each in inspect.signature(function).parameters.values() if each.kind != each.KEYWORD_ONLY]
    words = [str(each.replace(annotation=each.empty)).replace(" ", "") for each in positional]
    assert words == SIGNATURES[function].split()


# ---- FlashAttention ----


def test_flash_attn_honours_each_option():
    (q, k, v), slopes = inputs(), normal(2, 4).float().abs() / 20
    out, lse, probabilities = flash_attn.flash_attn_func(q, k, v, 0.0, 0.2, True, (25, 9), 4.0, slopes, True, True)
    want = expected(q, k, v, True, 0.2, (25, 0), 4.0, slopes)
    assert_close(out, want[0])
    assert_lse(lse, want[1])
    assert probabilities.numel() == 0


def test_flash_attn_with_stacked_tensors():
    qkv, offsets = normal(2, 50, 3, 2, 64), integers(0, 20, 50)
    assert_close(flash_attn.flash_attn_qkvpacked_func(qkv), expected(*qkv.unbind(2))[0])
    assert_close(flash_attn.flash_attn_kvpacked_func(qkv[:, :9, 0], qkv[:, :, 1:]), expected(*qkv.unbind(2))[0][:, :9])
    want = expected_packed(*qkv[0].unbind(1), offsets, offsets)[0]
    assert_close(flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 30), want)
    assert_close(
        flash_attn.flash_attn_varlen_kvpacked_func(qkv[0, :, 0], qkv[0, :, 1:], offsets, offsets, 30, 30), want
    )


def test_flash_attn_varlen():
    q, k, v = (tensor[0] for tensor in inputs())
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, *OFFSETS, 30, 45, causal=True, return_attn_probs=True)
    want = expected_packed(q, k, v, *OFFSETS, causal=True)
    assert_close(out, want[0])
    assert_lse(lse, want[1])


# ---- AITER ----


def test_aiter_honours_each_option():
    (q, k, v), bias, sinks = inputs(), normal(50, 90), normal(4).float() + 3
    out, lse = aiter.flash_attn_func(q, k, v, 0.0, 0.2, True, (25, -1, 3), bias, return_lse=True, sink_ptr=sinks)
    want = expected(q, k, v, True, 0.2, (25, -1, 3), bias=bias, sinks=sinks)
    assert_close(out, want[0])
    assert_lse(lse, want[1])


def test_aiter_dense_offsets_are_lengths():
    q, k, v = inputs()
    out = aiter.flash_attn_func(q, k, v, cu_seqlens_q=integers(0, 50, 70), cu_seqlens_kv=integers(0, 11, 101))
    assert_close(out[0], expected(q[0], k[0, :11], v[0, :11])[0])
    assert_close(out[1, :20], expected(q[1, :20], k[1], v[1])[0])
    assert (out[1, 20:] == 0).all()


@pytest.mark.parametrize(("device", "changes"), [("sim:gfx942", True), ("sim:gfx950", False)])
def test_aiter_rounds_as_asked_on_gfx942_alone(device, changes, monkeypatch):
    monkeypatch.setenv("ATTNC_DEVICE", device)
    even, truncated = (aiter.flash_attn_func(*(t.cpu() for t in inputs(9, 9)), how_v3_bf16_cvt=how) for how in (0, 2))
    assert (truncated.double().abs().sum() < even.double().abs().sum()) if changes else torch.equal(even, truncated)


def test_aiter_varlen_with_gaps_and_a_bias():
    (q, k, v), bias = (tensor[0] for tensor in inputs()), normal(50, 40)
    lengths, padded = (integers(0, 10, 25), integers(0, 40, 47)), (integers(0, 30, 50), integers(0, 45, 90))
    out = torch.full_like(q, torch.nan)
    gaps = {"cu_seqlens_q_padded": padded[0], "cu_seqlens_k_padded": padded[1]}
    assert aiter.flash_attn_varlen_func(q, k, v, *lengths, 15, 40, logits_soft_cap=4, bias=bias, out=out, **gaps) is out
    for i, j in [(slice(0, 10), slice(0, 40)), (slice(30, 45), slice(45, 52))]:
        assert_close(out[i], expected(q[i], k[j], v[j], softcap=4, bias=bias[i, : j.stop - j.start])[0])
    assert (out[10:30] == 0).all()


@pytest.mark.parametrize("options", [{"dropout_p": 1.5}, {"how_v3_bf16_cvt": 3}])
def test_aiter_refuses_by_name(options):
    with pytest.raises(attnc.Error, match=next(iter(options)).removesuffix("_p")):
        aiter.flash_attn_varlen_func(*(tensor[0] for tensor in inputs()), *OFFSETS, 30, 45, **options)
