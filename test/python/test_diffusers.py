"""Small models in bf16 on attnc must be as close to themselves in f32 as they are on diffusers' native backend."""

import copy
import importlib
import re
from unittest.mock import Mock

import pytest
from oracle import DEVICE, assert_close, assert_lse, error, expected, normal, torch

diffusers = pytest.importorskip("diffusers")
dispatch = importlib.import_module("diffusers.models.attention_dispatch")
ops = importlib.import_module("attnc._ops")
importlib.import_module("attnc.diffusers").register()

SIZES = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
# Two implementations that round at the same places differ by chance too.
MARGIN = 1.25


def sharpened(model):
    """Fresh weights give nearly flat attention, which would hide a fault."""
    for name, weight in model.named_parameters():
        weight.data *= 2 if "norm_q" in name or "norm_added_q" in name else 1
    return model.to(DEVICE, torch.bfloat16)


def common():
    text, timestep = normal(2, 8, 16), torch.tensor([0.25, 0.5], device=DEVICE).bfloat16()
    return {"hidden_states": normal(2, 16, 16), "encoder_hidden_states": text, "timestep": timestep}


def flux():
    torch.manual_seed(0)
    sizes = {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    ids = {"img_ids": normal(16, 3).float().round(), "txt_ids": torch.zeros(8, 3, device=DEVICE)}
    model = diffusers.FluxTransformer2DModel(**SIZES, **sizes)
    return sharpened(model), common() | ids | {"pooled_projections": normal(2, 16)}


def qwen_image():
    """The second prompt has 3 tokens of 8, which leaves a hole before the image's keys."""
    torch.manual_seed(0)
    model = diffusers.QwenImageTransformer2DModel(**SIZES, in_channels=16, out_channels=4, joint_attention_dim=16)
    mask = (torch.arange(8) < torch.tensor([[8], [3]])).to(DEVICE)
    return sharpened(model), common() | {"encoder_hidden_states_mask": mask, "img_shapes": [[(1, 4, 4)]] * 2}


def step(model, arguments, backend):
    """The output, and the gradients of the weights that make q, k and v."""
    model.set_attention_backend(backend)
    dtype = next(model.parameters()).dtype
    cast = {name: x.to(dtype) if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in arguments.items()}
    (out,) = model(**cast, return_dict=False)
    weights = [weight for name, weight in model.named_parameters() if re.search(r"to_[qkv]\.weight", name)]
    return out, torch.cat(torch.autograd.grad(out, weights, normal(*out.shape).to(dtype))).double()


@pytest.mark.parametrize("make", [flux, qwen_image])
def test_forward_and_backward(make, monkeypatch):
    launch = Mock(wraps=ops.launch)
    monkeypatch.setattr(ops, "launch", launch)
    model, arguments = make()
    exact = step(copy.deepcopy(model).float(), arguments, "native")
    theirs, ours = (list(map(error, step(model, arguments, backend), exact)) for backend in ("native", "attnc"))
    assert all(mine <= MARGIN * native for mine, native in zip(ours, theirs, strict=True)), (ours, theirs)
    assert {"dout" in call.args[0] for call in launch.call_args_list} == {False, True}, "attnc must run both passes"


def test_the_context_manager_a_flat_key_mask_and_the_lse():
    (q, k, v), mask = normal(3, 2, 24, 2, 32), normal(2, 24) > -1
    with dispatch.attention_backend("attnc"):
        out, lse = dispatch.dispatch_attention_fn(q, k, v, mask, scale=0.3, attention_kwargs={"return_lse": True})
    want = expected(q, k, v, scale=0.3, keep=mask[:, None, None])
    assert_close(out, want[0])
    assert_lse(lse, want[1])
