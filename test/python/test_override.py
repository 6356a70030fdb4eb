"""attnc.torch.override_sdpa: PyTorch's own function on attnc, in code that never names attnc."""

import concurrent.futures
import contextlib
import copy
from unittest import mock

import pytest
from oracle import BACKEND, DEVICE, GRADIENT_LIMIT, assert_close, leaves, normal, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import attnc
from attnc import _ops
from attnc.torch import override_sdpa
from attnc.torch import scaled_dot_product_attention as ours


@pytest.fixture
def launch():
    with mock.patch.object(_ops, "launch", wraps=_ops.launch) as launch:
        yield launch


def inputs(size=64, dtype=torch.bfloat16):
    return normal(2, 2, 20, size, dtype=dtype), *(x.clone() for x in normal(2, 2, 2, 30, size, dtype=dtype))


def doubled(tensors):
    return leaves(*(tensor.double() for tensor in tensors))


def dq(out, q):
    return torch.autograd.grad(out, q, normal(*out.shape).to(out.dtype))[0]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_it_serves_until_it_is_undone(mode):
    with mode():
        tensors, options = inputs(), {"is_causal": True, "scale": 0.2}
        before = sdpa(*tensors, **options)
        with override_sdpa() as override:
            during = sdpa(*tensors, **options)
        assert torch.equal(during, ours(*tensors, **options)) and not torch.equal(during, before)
        assert torch.equal(sdpa(*tensors, **options), before)
    assert (override.served, override.refused) == (1, {})


def test_overrides_nest_and_reach_other_threads():
    outer, inner = override_sdpa(), override_sdpa()
    sdpa(*inputs())
    for _ in range(2):
        outer.undo()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(sdpa, *inputs()).result()
    inner.undo()
    sdpa(*inputs())
    assert (outer.served, inner.served) == (1, 2)


def test_a_layer_of_pytorchs_trains_under_autocast_and_checkpointing(launch):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=DEVICE)
    (x,), hidden = leaves(normal(2, 20, 128).float()), normal(2, 20) > 1

    def call(layer, x):
        return layer(x, x, x, hidden, need_weights=False)[0]

    with override_sdpa() as override:
        with torch.autocast(DEVICE, torch.bfloat16):
            out = checkpoint(call, layer, x, use_reentrant=False)
        found = dq(out, x)
    want = call(copy.deepcopy(layer).double(), x.double())
    assert_close(out, want, GRADIENT_LIMIT)
    assert_close(found, dq(want, x).double(), GRADIENT_LIMIT)
    assert not override.refused and "dout" in launch.call_args.args[0]


@pytest.mark.parametrize(
    ("settings", "reason"), [({"dtype": torch.float32}, "torch.float32"), ({"size": 520}, "520")], ids=str
)
def test_what_attnc_refuses_is_left_to_pytorch_and_reported(settings, reason):
    q, k, v = leaves(*inputs(**settings))
    want = sdpa(q, k, v)
    with override_sdpa() as override:
        outs = [sdpa(q, k, v) for _ in range(2)]
    assert torch.equal(outs[0], want)
    assert_close(dq(outs[0], q), dq(want, q).double(), GRADIENT_LIMIT)
    ((refusal, count),) = override.refused.items()
    assert count == 2 and refusal.place.startswith(f"{__file__}:") and reason in refusal.reason
    assert override.report().splitlines()[1] == f"  2 at {refusal.place}: {refusal.reason}"


def test_cpu_tensors_are_left_without_the_simulator(monkeypatch):
    monkeypatch.delenv("ATTNC_DEVICE")
    tensors = [tensor.cpu() for tensor in inputs()]
    with override_sdpa() as override:
        out = sdpa(*tensors)
    assert torch.equal(out, sdpa(*tensors)) and "is on the CPU" in override.report()


def test_the_math_backend_keeps_its_second_derivatives():
    q, k, v = leaves(*inputs())
    with override_sdpa() as override, sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True)
        assert dq(first, k).any()
    assert "math backend" in override.report()


def test_a_tensor_subclass_keeps_pytorchs_ops():
    with override_sdpa() as override:
        out = sdpa(*(TwoTensor(tensor, tensor.clone()) for tensor in inputs()))
    assert_close(out.a, sdpa(*doubled(inputs())))
    assert "a TwoTensor may know only" in override.report()


def test_a_wrong_call_gets_pytorchs_error():
    q, k, v = inputs()
    with override_sdpa(), pytest.raises(RuntimeError) as caught:
        sdpa(q, k[..., :32], v)
    assert not isinstance(caught.value, attnc.Error)


def test_a_failure_is_not_hidden(launch):
    launch.side_effect = attnc.Error(attnc.Status.COMPILE_FAILED, "no compiler")
    with override_sdpa(), pytest.raises(attnc.Error, match="no compiler"):
        sdpa(*leaves(*inputs()))


@pytest.mark.parametrize(("dtype", "launches"), [(torch.bfloat16, 2), (torch.float32, 0)])
def test_per_sample_gradients(dtype, launches, launch):
    gradient = torch.func.grad(lambda *x: sdpa(*x).float().square().sum())
    with override_sdpa():
        found = torch.vmap(gradient)(*inputs(dtype=dtype))
    assert_close(found, gradient(*doubled(inputs(dtype=dtype))), GRADIENT_LIMIT)
    assert launch.call_count == launches


@pytest.mark.parametrize("training", [False, True])
def test_a_graph_keeps_the_choice_that_it_was_compiled_with(training, launch):
    def step(size, is_overridden):
        torch.compiler.reset()
        launch.reset_mock()
        compiled = torch.compile(lambda *x: sdpa(*x, is_causal=True), fullgraph=True, dynamic=True, backend=BACKEND)
        q, k, v = (tensor.requires_grad_(training) for tensor in inputs(size))
        with override_sdpa() if is_overridden else contextlib.nullcontext():
            compiled(q, k, v)
        assert_close(compiled(q, k, v), sdpa(*doubled((q, k, v)), is_causal=True))
        return launch.call_count

    assert [step(64, False), step(64, True), step(520, True), step(64, False)] == [0, 2, 0, 0]


def test_a_graph_of_free_sizes_leaves_a_larger_head_to_pytorch(launch):
    compiled = torch.compile(lambda *x: sdpa(*x), fullgraph=True, dynamic=True, backend=BACKEND)
    with override_sdpa():
        for size in (64, 520):
            assert_close(compiled(*inputs(size)), sdpa(*doubled(inputs(size))))
    assert launch.call_count == 1


@pytest.fixture
def computes(launch, monkeypatch):
    """Gives the `compute` of each launch so far. Calls count as long from 20 tokens on."""
    monkeypatch.setattr("attnc._compute.FEWEST_TOKENS", 20)
    monkeypatch.setattr("attnc._launch._thread.shortcuts", {})  # which would hide a repeated call
    return lambda: [call.args[1].get("compute") for call in launch.call_args_list]


def test_a_compute_holds_for_long_calls_of_inference(computes):
    q, k, v = (x / 1.5 for x in inputs())
    with override_sdpa(compute="int8") as override:
        out = sdpa(q, k, v)
        sdpa(q[:, :, :19], k, v)
        sdpa(q, k, v, dropout_p=0.1)
        sdpa(*leaves(q, k, v))
        sdpa(*inputs(288))
        sdpa(*inputs(dtype=torch.float32))
    assert_close(out, sdpa(*doubled((q, k, v))), 5e-2)
    assert computes() == ["int8", None, None, None, None]
    assert (override.served, override.unquantised.total(), override.refused.total()) == (5, 4, 1)
    for words in ("4 of the served calls ran in 16 bits", "fewer than 20", "gradients or has dropout", "over 256"):
        assert words in override.report()


def test_the_newest_compute_holds_and_graphs_keep_theirs(computes):
    tag, compiled = torch.compiler.config.cache_key_tag, torch.compile(lambda *x: sdpa(*x), backend=BACKEND)
    torch.compiler.reset()
    with override_sdpa():
        outer_tag = torch.compiler.config.cache_key_tag
        with override_sdpa(compute="int8"):
            assert torch.compiler.config.cache_key_tag not in (tag, outer_tag)
            quantised = compiled(*inputs())
        assert not torch.equal(sdpa(*inputs()), quantised) and torch.equal(compiled(*inputs()), quantised)
    assert computes().count("int8") == 2 and torch.compiler.config.cache_key_tag == tag


def test_a_compute_that_is_unknown_or_that_the_chip_lacks_is_an_error():
    with pytest.raises(attnc.Error, match=r"compute must be .* not 'int4'"):
        override_sdpa(compute="int4")
    with override_sdpa(compute="mxfp4"), pytest.raises(attnc.Error, match="gfx942 has no matrix instruction"):
        sdpa(*(x.cpu() for x in inputs()))
