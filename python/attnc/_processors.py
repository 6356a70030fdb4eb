"""diffusers' processors for Flux, Qwen-Image and Wan, with their norms and rotary embeddings inside attnc's kernels.

Each leaves to the processor that it extends any call whose layer, tensors or backend it does not know.
"""

import functools
import os
import warnings
from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.hooks.layer_skip import AttentionScoreSkipFunctionMode
from diffusers.models import normalization
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, _get_qkv_projections
from torch import Tensor

from ._compute import MODES, compute_for
from ._core import Error
from ._functions import attention
from ._launch import HALF_TYPES, Outline, check
from ._override import REFUSALS
from ._peers import mask_tensors, refuse

# The backends of the layers that `use` has reached, by its `compute`.
LENIENT_BACKENDS: dict[str | None, str] = {None: "attnc_or_native"}
LENIENT_BACKENDS.update({mode: f"attnc_{mode}_or_native" for mode in MODES})


@functools.cache
def _is_offered(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int], simulator: str | None) -> bool:
    try:
        if dtype not in HALF_TYPES:
            refuse(str(dtype), "use a 16-bit type, or autocast")
        check(device, {name: Outline(dtype, (1, 1, 1, sizes[name == "v"])) for name in "qkv"}, {}, ())
    except Error as error:
        if error.status not in REFUSALS:
            raise
        warnings.warn(f"attnc leaves some attention layers to PyTorch: {error}", stacklevel=1)
        return False
    return True


@torch.compiler.assume_constant_result
def _is_offered_now(device: torch.device, dtype: torch.dtype, size: int, v_size: int) -> bool:
    return _is_offered(device, dtype, (size, v_size), os.environ.get("ATTNC_DEVICE"))


def is_perturbed() -> bool:
    """Perturbed-attention guidance replaces PyTorch's function for one call, so that call must go there."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, AttentionScoreSkipFunctionMode) for mode in modes)


def serves(tensor: Tensor, size: int, v_size: int) -> bool:
    """Whether attnc has kernels for this device and type, and these head sizes. If not, it warns once."""
    is_cast = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    dtype = torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype
    return not is_perturbed() and _is_offered_now(tensor.device, dtype, size.__index__(), v_size.__index__())


def flat_mask_of_keys(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """To diffusers, a mask of [B, Sk] is one of keys."""
    return mask[:, None, None] if mask is not None and mask.shape == (q.shape[0], k.shape[1]) else mask


def _computes(processor: Any) -> list[str | None]:
    """That of its backend, if `use` chose the backend."""
    return [compute for compute, name in LENIENT_BACKENDS.items() if processor._attention_backend == name]


def _can_fuse(processor: Any, x: Tensor, head_dim: int) -> bool:
    is_chosen = bool(_computes(processor)) and processor._parallel_config is None
    return is_chosen and serves(x, head_dim, head_dim)


def _fused_norms(x: Tensor, *norms: Any) -> dict[str, Any] | None:
    """Those of q and k, and then of the text's, as attnc's arguments. None if a norm must be called, as to load it."""
    for norm in norms:
        if type(norm) not in (torch.nn.RMSNorm, normalization.RMSNorm) or getattr(norm, "bias", None) is not None:
            return None
        if norm._forward_hooks or norm._forward_pre_hooks or "forward" in vars(norm):
            return None
        if norm.weight is None or norm.weight.device != x.device or not norm.eps or norm.eps != norms[0].eps:
            return None
    names = "q_norm_weight", "k_norm_weight", "q_prefix_weight", "k_prefix_weight"
    return {name: norm.weight for name, norm in zip(names, norms, strict=False)} | {"norm_eps": norms[0].eps}


def _rotary(cos: Tensor, sin: Tensor, x: Tensor) -> dict[str, Any]:
    """From tables of [tokens, pairs] with any strides."""
    cos, sin = torch.stack([cos, sin]).to(x.device, torch.float32)
    return {"rotary": "interleaved", "rotary_cos": cos, "rotary_sin": sin}


def _project(attn: Any, x: Tensor, joined: str, *parts: str) -> list[Tensor]:
    if isinstance(attn, AttentionModuleMixin) and attn.fused_projections:  # Qwen-Image's processor never joins them
        return list(getattr(attn, joined)(x).chunk(3, -1))
    return [getattr(attn, part)(x) for part in parts]


def _attend(processor: Any, factors: list[Tensor], head_dim: int, mask: Tensor | None, fused: dict[str, Any]) -> Tensor:
    """The tensors are [B, S, H x D]."""
    q, k, v = (x.unflatten(-1, (-1, head_dim)) for x in factors)
    more = fused | mask_tensors(flat_mask_of_keys(mask, q, k))
    return attention(q, k, v, compute=compute_for(_computes(processor)[0], [q, k, v, *more.values()]), **more).flatten(
        2
    )


def _finish(attn: Any, out: Tensor) -> Tensor:
    for layer in attn.to_out:
        out = layer(out)
    return out


def _joint(
    processor: Any, attn: Any, image: Tensor, text: Tensor, head_dim: int, mask: Tensor | None, fused: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """One softmax over both streams. The text comes first, so it is the prefix that has norms of its own."""
    of_text = _project(attn, text, "to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj")
    of_image = _project(attn, image, "to_qkv", "to_q", "to_k", "to_v")
    factors = [torch.cat(pair, 1) for pair in zip(of_text, of_image, strict=True)]
    out = _attend(processor, factors, head_dim, mask, fused | {"norm_prefix": text.shape[1]})
    text, image = out.split([text.shape[1], image.shape[1]], 1)
    return _finish(attn, image.contiguous()), attn.to_add_out(text.contiguous())


class FluxProcessor(FluxAttnProcessor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        x, text, is_joint = hidden_states, encoder_hidden_states, attn.added_kv_proj_dim is not None
        fused = _fused_norms(x, attn.norm_q, attn.norm_k, *([attn.norm_added_q, attn.norm_added_k] if is_joint else []))
        if not fused or is_joint != (text is not None) or not _can_fuse(self, x, attn.head_dim):
            return super().__call__(attn, x, text, attention_mask, image_rotary_emb)
        if image_rotary_emb is not None:  # each angle stands twice
            fused |= _rotary(image_rotary_emb[0][:, ::2], image_rotary_emb[1][:, ::2], x)
        if text is not None:
            return _joint(self, attn, x, text, attn.head_dim, attention_mask, fused)
        factors = _project(attn, x, "to_qkv", "to_q", "to_k", "to_v")
        return _attend(self, factors, attn.head_dim, attention_mask, fused)


class QwenImageProcessor(QwenDoubleStreamAttnProcessor2_0):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        x, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
        fused = _fused_norms(x, attn.norm_q, attn.norm_k, attn.norm_added_q, attn.norm_added_k)
        head_dim = attn.inner_dim // attn.heads
        if not fused or text is None or attention_mask is not None or not _can_fuse(self, x, head_dim):
            return super().__call__(attn, x, text, mask, attention_mask, image_rotary_emb)
        if image_rotary_emb is not None:  # complex numbers, the image's first
            angles = torch.view_as_real(torch.cat(image_rotary_emb[::-1]))  # Inductor 2.11 fails on a cat of real views
            fused |= _rotary(angles[..., 0], angles[..., 1], x)
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, x.shape[1]), value=1)
        return _joint(self, attn, x, text, head_dim, mask, fused)


class WanProcessor(WanAttnProcessor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Any:
        x, text, head_dim = hidden_states, encoder_hidden_states, attn.inner_dim // attn.heads
        fused = _fused_norms(x, attn.norm_q, attn.norm_k)
        has_plain_angles = rotary_emb is None or (text is None and rotary_emb[0].shape[:-3].numel() == 1)
        if not fused or attn.add_k_proj is not None or not has_plain_angles or not _can_fuse(self, x, head_dim):
            return super().__call__(attn, x, text, attention_mask, rotary_emb)
        fused |= {name: fused[name].unflatten(0, (-1, head_dim)) for name in ("q_norm_weight", "k_norm_weight")}
        if rotary_emb is not None:
            cos, sin = (table.reshape(-1, head_dim)[:, ::2] for table in rotary_emb)
            fused |= _rotary(cos, sin, x)
        factors = list(_get_qkv_projections(attn, x, text))
        return _finish(attn, _attend(self, factors, head_dim, attention_mask, fused | {"norm_across_heads": True}))


FUSED = {kind.__base__: kind for kind in (FluxProcessor, QwenImageProcessor, WanProcessor)}
for _kind in (FluxProcessor, QwenImageProcessor):  # diffusers' guiders look a processor up by its exact class
    AttentionProcessorRegistry.register(_kind, AttentionProcessorRegistry.get(_kind.__base__))
