"""Where each tensor has its batch and its heads, along which a call can be cut up, or joined with others."""

import re
from typing import Any, NamedTuple


class Axes(NamedTuple):
    batch: int | None
    heads: int | None


def _table(*rows: tuple[str, int | None, int | None]) -> dict[str, Axes]:
    return {name: Axes(batch, heads) for names, batch, heads in rows for name in names.split()}


# A negative axis counts from the last, and may be missing: a packed tensor has no batch, and a mask broadcasts.
_AXES = _table(
    ("q k v out out_residual out_gate out_a out_b q_rope k_new v_new", -4, -2),
    ("mask bias", -4, -3),
    ("q_token_descale k_token_descale v_token_descale", -3, -1),
    ("q_block_descale k_block_descale v_block_descale", -3, -2),
    ("alibi_slopes q_descale k_descale v_descale out_descale", -2, -1),
    ("sinks k_page_descale v_page_descale", None, -1),
    ("key_mask q_positions k_positions kv_block_lens key_counts", -2, None),
    ("seqlens_q seqlens_k cache_seqlens from_zero", 0, None),
    ("kv_block_indices kv_block_counts full_block_indices full_block_counts initial_state final_state", 0, 1),
    ("g beta", 0, 2),
    ("A_log dt_bias", None, 0),
    ("state_pool", None, 1),
    ("q_norm_weight k_norm_weight", None, -2),
    ("q_prefix_weight k_prefix_weight rotary_cos rotary_sin dropout_state", None, None),
)
# With any of these, a sequence is no longer an index of the first axis.
_OFFSETS = frozenset(
    ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cache_batch_idx", "block_table", "kv_indptr", "kv_page_indices")
) | {"kv_last_page_lens", "slots", "state_slots", "write_slots", "cu_blocks_q", "cu_blocks_k"}
_OPS = (None, "merge", "append", "gated-delta")


def _of_built_in(name: str, rank: int, first_rank: int) -> Axes | None:
    if name.partition("_")[0] == "lse":  # it may have an extra last axis
        return Axes(0 if first_rank == 4 else None, first_rank - 3)
    if name == "key_indices":
        return Axes(0 if first_rank == 4 else None, rank - 2 if rank == first_rank else None)
    if name in _OFFSETS:
        return Axes(None, None)
    if name not in _AXES:
        return _of_built_in(name[1:], rank, first_rank) if name.startswith("d") else None
    batch, heads = (None if axis is None or not -rank <= axis < rank else axis % rank for axis in _AXES[name])
    return Axes(batch, heads)


def axis_of(field: str | None, name: str, rank: int, ranks: dict[str, int], options: dict[str, Any]) -> int | None:
    """The axis for a field of `Axes` in a tensor or result of a call whose tensors have `ranks`."""
    own = options.get("tensor", ())
    is_own = name in own or (name not in ranks and name.removeprefix("d") in own)
    axes = None if is_own else _of_built_in(name, rank, next(iter(ranks.values())))
    return axes[Axes._fields.index(field)] if axes and field else None


def separable(ranks: dict[str, int], options: dict[str, Any]) -> list[str]:
    """The fields of `Axes` whose indices a call works on independently, but for its expressions and its dropout."""
    first, own = next(iter(ranks.values())), options.get("tensor", ())
    if options.get("op") not in _OPS or not all(name in own or _of_built_in(name, 4, first) for name in ranks):
        return []
    is_dense = first == 4 and not any(name in _OFFSETS for name in ranks)
    mixes_heads = options.get("tiled_heads") or options.get("norm_across_heads")
    return (["batch"] if is_dense else []) + ([] if mixes_heads else ["heads"])


def with_index(field: str, replacement: str, options: dict[str, Any], scalars: dict[str, Any]) -> dict[str, Any]:
    """The options, with `replacement` for the built-in name `b` or `h` in their expressions."""
    name = field[0]
    if name in scalars or name in options.get("tensor", ()):
        return options
    expressions = [key for key in ("mask", "score") if key in options]
    return options | {key: re.sub(rf"\b{name}\b", replacement, options[key]) for key in expressions}
