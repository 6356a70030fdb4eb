"""attnc.torch.gated_delta_rule and attnc.fla against the recurrence in fp64."""

import pytest
from oracle import assert_close, assert_opcheck, expected_delta, integers, normal, spans, torch
from torch.nn.functional import normalize, softplus

import attnc
from attnc import fla
from attnc.torch import gated_delta_rule

LIMIT = 1.2e-2


def tokens(batch=2, length=70):
    q, k = normalize(normal(2, batch, length, 1, 64), dim=-1)
    gates = normal(2, batch, length, 2).float()
    return q, k, normal(batch, length, 2, 128), -softplus(gates[0]) / 8, gates[1].sigmoid().bfloat16()


def assert_both(results, expected):
    assert results[1].dtype == torch.float32
    for result, want in zip(results, expected, strict=True):
        assert_close(result, want, LIMIT)


def test_prefill_then_decode_with_a_transposed_state():
    data, start = tokens(length=71), normal(2, 2, 128, 64).float()
    options = {"scale": 0.5, "output_final_state": True, "state_v_first": True}
    head, state = fla.chunk_gated_delta_rule(*(x[:, :70] for x in data), initial_state=start, **options)
    *rest, beta = (x[:, 70:] for x in data)
    tail, state = fla.fused_recurrent_gated_delta_rule(*rest, beta=beta, initial_state=state, **options)
    assert_both((torch.cat([head, tail], 1), state.mT), expected_delta(*data, start.mT, 0.5))


def test_fused_steps_on_packed_sequences():
    (q, k), v, (g, beta) = normal(2, 1, 80, 1, 64), normal(1, 80, 2, 128), normal(2, 1, 80, 2)
    (a_log, dt_bias), offsets = normal(2, 2).float() - 2, integers(0, 70, 80).long()
    steps = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval", "use_gate_in_kernel")
    options = dict.fromkeys(steps, True) | {"A_log": a_log, "dt_bias": dt_bias, "cu_seqlens": offsets}
    out, state = fla.chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True, **options)
    unit = (normalize(x.double(), dim=-1) for x in (q, k))
    plain = *unit, v, -a_log.exp() * softplus(g + dt_bias), 2 * beta.double().sigmoid()
    for index, span in enumerate(spans(offsets)):
        assert_both((out[:, span], state[index, None]), expected_delta(*(x[:, span] for x in plain)))


def test_the_recurrent_function_needs_no_gates():
    q, k, v, g, beta = tokens(length=3)
    out, state = fla.fused_recurrent_gated_delta_rule(q, k, v)
    assert_close(out, expected_delta(q, k, v, 0 * g, torch.ones_like(beta))[0], LIMIT)
    assert state is None


def test_a_pool_changes_in_place_in_a_compiled_graph():
    data, pool = tokens(length=1), normal(5, 2, 64, 128).float()
    before = pool.clone()
    step = torch.compile(gated_delta_rule, fullgraph=True, backend="aot_eager")
    out = step(*data, state_pool=pool, state_slots=integers(-1, 3))
    assert_both((out[1:], pool[3:4]), expected_delta(*(x[1:] for x in data), before[3:4]))
    assert torch.equal(pool[[0, 1, 2, 4]], before[[0, 1, 2, 4]])


@pytest.mark.parametrize("options", [{"state_v_first": True}, {"cu_seqlens": integers(0, 1, 3)}])
def test_opcheck(options):
    assert_opcheck(lambda: gated_delta_rule(*tokens(1, 3), return_state=True, **options))


def test_refusals_name_the_cause():
    q, k, v, g, beta = tokens(length=3)
    with pytest.raises(attnc.Error, match="gk is not supported"):
        fla.fused_recurrent_gated_delta_rule(q, k, v, gk=k)
    with pytest.raises(attnc.Error, match="cp_context is not supported"):
        fla.chunk_gated_delta_rule(q, k, v, g, beta, cp_context=object())
    with pytest.raises(attnc.Error, match="no backward pass for the op gated-delta"):
        gated_delta_rule(q.requires_grad_(), k, v, g, beta).sum().backward()
