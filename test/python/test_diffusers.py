"""Small models in bf16 on attnc must be as close to themselves in f32 as they are on diffusers' native backend."""

import contextlib
import copy
import importlib
import pickle
import re
from unittest import mock

import pytest
from oracle import BACKEND, DEVICE, assert_close, assert_lse, error, expected, normal, slow, torch

import attnc

diffusers = pytest.importorskip("diffusers")
dispatch = importlib.import_module("diffusers.models.attention_dispatch")
ops = importlib.import_module("attnc._ops")
backend = importlib.import_module("attnc.diffusers")
backend.register()

SIZES = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
# Two implementations that round at the same places differ by chance too.
MARGIN = 1.25


def sharpened(model):
    """Fresh weights give nearly flat attention, which would hide a fault."""
    for name, weight in model.named_parameters():
        if re.search(r"norm_(added_)?[qk]", name):
            weight.data = torch.rand_like(weight) + 1
        elif re.search(r"(attentions.*|attn)\.to_q\.weight", name):
            weight.data *= 4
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


def wan():
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 8}
    model = diffusers.WanTransformer3DModel(num_layers=1, attention_head_dim=32, num_attention_heads=2, **sizes)
    return sharpened(model), common() | {"hidden_states": normal(2, 4, 2, 4, 6)}


def sd3():
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    sizes |= {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2, "caption_projection_dim": 64}
    model = diffusers.SD3Transformer2DModel(sample_size=8, dual_attention_layers=(0,), **sizes)
    return sharpened(model), common() | {"hidden_states": normal(2, 4, 8, 8), "pooled_projections": normal(2, 16)}


def unet():
    """Its cross-attention gets the text's padding as a bias."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    model = diffusers.UNet2DConditionModel(**blocks, layers_per_block=1, cross_attention_dim=16, attention_head_dim=1)
    arguments = {"sample": normal(2, 4, 4, 4), "timestep": 5, "encoder_hidden_states": normal(2, 8, 16)}
    return sharpened(model), arguments | {"encoder_attention_mask": qwen_image()[1]["encoder_hidden_states_mask"]}


def vae():
    torch.manual_seed(0)
    return sharpened(diffusers.AutoencoderKL(block_out_channels=(32,))), {"sample": normal(2, 3, 4, 4)}


def step(model, arguments, name=None):
    """The output, and the gradients of the weights that make q, k and v."""
    if name:
        model.set_attention_backend(name)
    dtype = next(model.parameters()).dtype
    cast = {name: x.to(dtype) if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in arguments.items()}
    (out,) = model(**cast, return_dict=False)
    weights = [
        x for name, x in model.named_parameters() if re.search(r"(to_(q|k|v|qkv)|norm_(added_)?[qk])\.weight", name)
    ]
    gradients = torch.autograd.grad(out, weights, normal(*out.shape).to(dtype), materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in gradients]).double()


@pytest.fixture
def launches():
    """Gives the names of the tensors of each launch so far."""
    with mock.patch.object(ops, "launch", wraps=ops.launch) as launch:
        yield lambda: [set(call.args[0]) for call in launch.call_args_list]


@contextlib.contextmanager
def none_left_to_pytorch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert not any(event.name == "aten::scaled_dot_product_attention" for event in profile.events())


def compare(model, arguments, switch):
    exact, theirs = step(copy.deepcopy(model).float(), arguments), step(model, arguments)
    result = switch(model)
    with none_left_to_pytorch():
        ours = step(model, arguments)
    for mine, native, want in zip(ours, theirs, exact, strict=True):
        assert error(mine, want) <= MARGIN * error(native, want)
    return result


@pytest.mark.parametrize("make", [flux, qwen_image])
def test_the_backend_trains(make, launches):
    compare(*make(), lambda model: model.set_attention_backend("attnc"))
    assert {"dout" in names for names in launches()} == {False, True}


NORMS_AND_ROTARY = {"q_norm_weight", "k_prefix_weight", "rotary_cos"}


@pytest.mark.parametrize(
    ("make", "layers", "fused"),
    [
        (flux, 2, NORMS_AND_ROTARY),
        (qwen_image, 1, NORMS_AND_ROTARY | {"key_mask"}),
        (wan, 2, {"q_norm_weight", "k_norm_weight", "rotary_cos"}),
        (sd3, 2, set()),
        (unet, 2, set()),
        (vae, 2, set()),
    ],
)
def test_use_leaves_pytorch_no_attention(make, layers, fused, launches):
    assert compare(*make(), backend.use) == layers
    assert len(launches()) == 2 * layers and fused <= launches()[0]


@pytest.mark.parametrize("make", [flux, wan, unet])
def test_joined_projections_and_checkpointing_after_use(make, launches):
    model, arguments = make()
    backend.use(model)
    want = step(model, arguments)[0]
    model.fuse_qkv_projections()
    model.enable_gradient_checkpointing()
    assert_close(step(model, arguments)[0], want.double())
    assert len(launches()) == 4 + 6


@pytest.mark.parametrize("make", [flux, qwen_image, wan, unet])
def test_a_model_compiles_whole_after_use(make, launches):
    model, arguments = make()
    layers = backend.use(model)
    with torch.no_grad():
        outs = [call(**arguments).sample for call in (torch.compile(model, fullgraph=True, backend=BACKEND), model)]
    assert_close(outs[0], outs[1].double(), 3e-2)
    assert len(launches()) == 2 * layers


@pytest.mark.parametrize("make", [flux, unet])
def test_f32_stays_with_pytorch_unless_autocast_is_on(make, launches):
    model, arguments = make()
    want = step(model.float(), arguments)[0]
    backend.use(model)
    importlib.import_module("attnc._processors")._is_offered.cache_clear()
    with pytest.warns(UserWarning, match="leaves some attention layers to PyTorch: torch.float32") as caught:
        assert torch.equal(step(model, arguments)[0], want)
    assert len(caught) == 1 and not launches()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(step(model, arguments)[0], want.double(), 3e-2)
    assert len(launches()) == 4


@pytest.mark.parametrize("make", [flux, unet])
def test_use_reaches_only_its_model_and_can_be_undone(make, launches):
    model, arguments = make()
    want, processors = step(model, arguments)[0], model.attn_processors
    assert [backend.use(model) for _ in range(2)] == [2, 2]
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    backend.restore(model)
    assert torch.equal(step(model, arguments)[0], want) and model.attn_processors == processors and not launches()
    for weight in model.parameters():
        weight.data.zero_()
    for twin in twins:
        assert_close(step(twin, arguments)[0], want.double(), 3e-2)
    assert len(launches()) == 2 * 4


@pytest.mark.parametrize(
    "switch", [backend.use, lambda model: model.set_attention_backend("attnc")], ids=["use", "name"]
)
def test_guidance_still_perturbs_a_layer(switch):
    model, arguments = qwen_image()
    skips = {"skip_attention": False, "skip_ff": False, "skip_attention_scores": True}
    config = diffusers.LayerSkipConfig([0], "transformer_blocks", **skips)
    stock = copy.deepcopy(model)
    switch(model)
    for each in (model, stock):
        diffusers.apply_layer_skip(each, config)
    assert torch.equal(step(model, arguments)[0], step(stock, arguments)[0])


def test_a_layer_on_flex_attention_keeps_it():
    model, _ = flux()
    model.transformer_blocks[0].attn.set_attention_backend("flex")
    assert backend.use(model) == 1


def test_a_norm_with_a_hook_is_called(launches):
    model, arguments = qwen_image()
    model.transformer_blocks[0].attn.norm_k.register_forward_hook(lambda norm, inputs, out: -out)
    compare(model, arguments, backend.use)
    assert "q_norm_weight" not in launches()[0]


def test_sliced_attention_is_replaced():
    model, arguments = unet()
    model.set_attention_slice("max")
    assert compare(model, arguments, backend.use) == 2


def test_a_whole_pipeline():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, num_attention_heads=1))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae()[0], sharpened(encoder), None, unet()[0], scheduler, None, None
    pipeline = diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)

    def draw():
        text = pipeline.text_encoder(torch.arange(8, device=DEVICE)[None])[0]
        settings = {"height": 8, "width": 8, "num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return pipeline(prompt_embeds=text, generator=torch.Generator().manual_seed(0), **settings).images

    want = draw()
    assert backend.use(pipeline) == 5
    with none_left_to_pytorch():
        assert_close(draw(), want.double(), 3e-2)
    with pytest.raises(attnc.Error, match="must be a module or a pipeline, but is a DDIMScheduler"):
        backend.use(scheduler)


@slow
def test_a_pretrained_unet():
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32").to(DEVICE, torch.bfloat16)
    assert compare(model, {"sample": normal(2, 3, 32, 32) / 1.5, "timestep": 500}, backend.use) == 6


def test_the_context_manager_a_flat_key_mask_and_the_lse():
    (q, k, v), mask = normal(3, 2, 24, 2, 32), normal(2, 24) > -1
    with dispatch.attention_backend("attnc"):
        out, lse = dispatch.dispatch_attention_fn(q, k, v, mask, scale=0.3, attention_kwargs={"return_lse": True})
    want = expected(q, k, v, scale=0.3, keep=mask[:, None, None])
    assert_close(out, want[0])
    assert_lse(lse, want[1])


@pytest.fixture
def computes(monkeypatch):
    """Gives the `compute` of each launch so far. Calls count as long from 12 tokens on, so a text's 8 do not."""
    monkeypatch.setattr("attnc._compute.FEWEST_TOKENS", 12)
    monkeypatch.setattr("attnc._launch._thread.shortcuts", {})  # which would hide a repeated call
    with mock.patch.object(ops, "launch", wraps=ops.launch) as launch:
        yield lambda: [call.args[1].get("compute") for call in launch.call_args_list]


@pytest.mark.parametrize(("make", "wanted"), [(wan, ["int8", None]), (unet, ["int8", None]), (qwen_image, ["int8"])])
def test_use_quantises_the_long_calls(make, wanted, computes):
    model, arguments = make()
    with torch.no_grad():
        want = model(**arguments).sample
        backend.use(model, compute="int8")
        for call in (copy.deepcopy(model), torch.compile(model, fullgraph=True, backend=BACKEND)):
            assert_close(call(**arguments).sample, want.double(), 5e-2)
        backend.restore(model)
        assert torch.equal(model(**arguments).sample, want)
    assert computes() == 2 * wanted


def test_a_model_with_a_compute_trains_in_16_bits(computes):
    importlib.import_module("attnc._compute")._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="in 16 bits and not in int8, since it records gradients") as caught:
        compare(*flux(), lambda model: backend.use(model, compute="int8"))
    assert len(caught) == 1 and computes() == [None] * 4


def test_a_quantising_backend_by_name(computes):
    q, k, v = normal(3, 2, 24, 2, 32) / 1.5
    with dispatch.attention_backend("attnc_int8"):
        assert_close(dispatch.dispatch_attention_fn(q, k, v, scale=0.2), expected(q, k, v, scale=0.2)[0], 5e-2)
    assert computes() == ["int8"]
    with dispatch.attention_backend("attnc_mxfp4"), pytest.raises(attnc.Error, match="no matrix instruction"):
        dispatch.dispatch_attention_fn(*(x.cpu() for x in (q, k, v)))
