"""Ring attention: each rank keeps its queries, while keys and values travel round the ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._compute import mode_of
from ._core import Error, Status
from ._functions import attention, autocast, merge
from ._gradients import attention_gradients
from ._ops import needs_gradient

_ALL = slice(None)


class _Transfer:
    """Starts sending tensors to some ranks of a group, and receiving as many of the same shapes from others."""

    def __init__(self, tensors: list[Tensor], to: list[int], sources: list[int], group: Any) -> None:
        ranks, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
        self.sent = [tensor.contiguous() for tensor in tensors]
        kept = iter([tensor for tensor, peer in zip(self.sent, to, strict=True) if peer == rank])
        self.received = [
            next(kept) if peer == rank else torch.empty_like(x) for x, peer in zip(self.sent, sources, strict=True)
        ]
        moves = [
            dist.P2POp(move, tensor, ranks[peer], group)
            for move, buffers, peers in ((dist.isend, self.sent, to), (dist.irecv, self.received, sources))
            for tensor, peer in zip(buffers, peers, strict=True)
            if peer != rank
        ]
        self.requests = dist.batch_isend_irecv(moves) if moves else []

    def wait(self) -> list[Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


def _pass_on(tensors: list[Tensor], group: Any) -> _Transfer:
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    return _Transfer(tensors, [(rank + 1) % size] * len(tensors), [(rank - 1) % size] * len(tensors), group)


# ---- The zigzag order: of a sequence's 2n chunks, rank r of n holds the r-th and the r-th from the end ----


def _reorder(tensors: list[Tensor], to_zigzag: bool, group: Any) -> list[Tensor]:
    """Trades the halves of each [B, S, ...] between consecutive shards and zigzag ones."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    consecutive = [min(chunk, 2 * size - 1 - chunk) for chunk in (2 * rank, 2 * rank + 1)]
    zigzag = [chunk // 2 for chunk in (rank, 2 * size - 1 - rank)]
    to, sources = (consecutive, zigzag) if to_zigzag else (zigzag, consecutive)
    halves = [half for tensor in tensors for half in tensor.chunk(2, 1)]
    received = _Transfer(halves, to * len(tensors), sources * len(tensors), group).wait()
    return [torch.cat(received[index : index + 2], 1) for index in range(0, len(received), 2)]


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, to_zigzag: bool, group: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.settings = not to_zigzag, group
        ctx.trains = [tensor.is_floating_point() for tensor in tensors]
        return tuple(_reorder(list(tensors), to_zigzag, group))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        moved = iter(_reorder([x for x, trains in zip(gradients, ctx.trains, strict=True) if trains], *ctx.settings))
        return None, None, *(next(moved) if trains else None for trains in ctx.trains)


def zigzag_shard(tensor: Tensor, group: Any = None, dim: int = 1) -> Tensor:
    """This rank's share of a whole sequence along `dim`, for `ring_attention(..., zigzag=True)`."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if tensor.shape[dim] % (2 * size):
        raise Error(Status.INVALID, f"the length is {tensor.shape[dim]}, but must be a multiple of 2 x {size} ranks")
    chunks = tensor.tensor_split(2 * size, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


# ---- The ring ----


class _Step(NamedTuple):
    """What a rank computes with one rank's keys."""

    rows: slice
    columns: slice
    tensors: dict[str, Tensor]  # k, v and any key mask, at `columns`
    causal: bool


def _steps(k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool, group: Any) -> Iterator[_Step]:
    """This rank's own keys come first. Causal shards are in zigzag order, so every step covers half of its pairs."""
    rank, size, half = dist.get_rank(group), dist.get_world_size(group), k.shape[1] // 2
    shard = [k, v] if key_mask is None else [k, v, key_mask]
    for step in range(size):
        transfer = _pass_on(shard, group) if step < size - 1 else None
        rows = slice(half, None) if causal and step > rank else _ALL
        columns = slice(half) if causal and 0 < step <= rank else _ALL
        tensors = {name: tensor[:, columns] for name, tensor in zip(("k", "v", "key_mask"), shard, strict=False)}
        yield _Step(rows, columns, tensors, causal and step == 0)
        shard = transfer.wait() if transfer else shard


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        causal: bool,
        scale: float | None,
        group: Any,
        compute: str | None,
    ) -> tuple[Tensor, Tensor]:
        total: Any = None
        for step in _steps(k, v, key_mask, causal, group):
            more: dict[str, Any] = {"scale": scale, "out_dtype": torch.float32, "lse_terms": 2, **step.tensors}
            part = attention(q[:, step.rows], causal=step.causal, return_lse=True, compute=compute, **more)
            if total is None:
                total = part
            else:
                rows = total[0][:, step.rows], total[1][:, :, step.rows]
                merge(*rows, *part, out=rows[0], lse=rows[1])
        out, lse = total
        ctx.save_for_backward(q, k, v, key_mask, out, lse)  # in f32, since a shard's gradients rest on its last bits
        ctx.settings = causal, {} if scale is None else {"scale": scale}, group
        return out.to(q.dtype), lse.sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        """With the whole output and LSE, each shard gives its share. dk and dv follow their shard round the ring."""
        q, k, v, key_mask, out, lse = ctx.saved_tensors
        causal, scalars, group = ctx.settings
        dq, *sums = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (q, k, v))
        transfer = None
        for rows, columns, tensors, is_causal in _steps(k, v, key_mask, causal, group):
            own = {"q": q[:, rows], "out": out[:, rows], "dout": dout[:, rows]}
            own |= {"lse": lse[:, :, rows], "dlse": dlse[:, :, rows]}
            shares = attention_gradients(own | tensors, {"causal": is_causal}, scalars, dict.fromkeys("qkv", dq.dtype))
            sums = transfer.wait() if transfer else sums
            for total, share in zip((dq[:, rows], *(x[:, columns] for x in sums)), shares, strict=True):
                total += share
            transfer = _pass_on(sums, group)
        dk, dv = transfer.wait() if transfer else sums
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None, None, None, None


def _causal_on_consecutive_shards(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float | None, group: Any, compute: str | None
) -> tuple[Tensor, Tensor]:
    length = q.shape[1]
    if length % 2:  # one more token, which nobody sees, makes two equal halves
        key_mask = q.new_ones((1, length), dtype=torch.bool) if key_mask is None else key_mask
        key_mask = torch.nn.functional.pad(key_mask, (0, 1))
        q, k, v = (torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (q, k, v))
    q, k, v, *masks = _Reorder.apply(True, group, q, k, v, *([] if key_mask is None else [key_mask]))
    out, lse = _Ring.apply(q, k, v, masks[0] if masks else None, True, scale, group, compute)
    out, lse = _Reorder.apply(False, group, out, lse.mT)
    return out[:, :length].contiguous(), lse[:, :length].mT.contiguous()


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    zigzag: bool = False,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    compute: str | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over a sequence that is cut into equal, consecutive shards, one for each rank of `group`.

    Every rank calls it with its own shard of each tensor, and gets its shard of the results. With `causal`, the ranks
    first trade halves of their shards so that all have the same work, unless `zigzag` says that the shards already come
    from `zigzag_shard`.
    """
    if causal and q.shape[1:2] != k.shape[1:2]:
        raise Error(Status.INVALID, f"causal needs as many queries as keys, but q is {q.shape} and k is {k.shape}")
    if zigzag and k.shape[1] % 2:
        raise Error(Status.INVALID, f"a zigzag shard has two equal chunks, but k has {k.shape[1]} tokens")
    named = {"q": q, "k": k, "v": v}
    compute = mode_of(compute)
    if compute and (learner := needs_gradient(named)):
        raise Error(Status.UNSUPPORTED, f"{learner} requires a gradient, but backward is not offered with compute")
    autocast(named)
    q, k, v = named.values()
    group = dist.group.WORLD if group is None else group
    if causal and not zigzag and dist.get_world_size(group) > 1 and q.shape[1]:
        out, lse = _causal_on_consecutive_shards(q, k, v, key_mask, scale, group, compute)
    else:
        out, lse = _Ring.apply(q, k, v, key_mask, causal, scale, group, compute)
    return (out, lse) if return_lse else out
