include "Base.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::attnc::attn";
  let hasOperationAttrVerify = 1;
  let summary = "What to compute, as a graph over whole tensors";
}

def Attn_GraphOp : ContainerOp<Attn_Dialect, "graph", [IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "One problem";
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "attr-dict-with-keyword $body";
}

def Attn_InputOp : Op<Attn_Dialect, "input", [Pure]> {
  let summary = "A tensor that the caller passes by name";
  let description = [{ `aligned` carries the problem's alignment promise. }];
  let arguments = (ins StrAttr:$name, UnitAttr:$aligned);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

def Attn_ScalarOp : Op<Attn_Dialect, "scalar", [Pure]> {
  let summary = "A number known at launch, as a formula of the launch recipe";
  let arguments = (ins StrAttr:$formula);
  let results = (outs AnyTypeOf<[I32, F32]>:$result);
  let assemblyFormat = "$formula attr-dict `:` type($result)";
}

def Attn_OutputOp : Op<Attn_Dialect, "output"> {
  let summary = "Stores a value in the caller's tensor of that name";
  let arguments = (ins StrAttr:$name, AnyRankedTensor:$value, UnitAttr:$aligned);
  let assemblyFormat = "$name `,` $value attr-dict `:` type($value)";
}

def Attn_Tiles : StringBasedAttr<CPred<[{
  ::llvm::isa<::mlir::StringAttr>($_self) &&
  ::llvm::is_contained({"small", "small,large", "large,small"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())
}]>, "small, small,large or large,small">;

def Attn_Activation : StringBasedAttr<CPred<[{
  ::llvm::isa<::mlir::StringAttr>($_self) &&
  ::llvm::is_contained({"silu", "sigmoid", "none"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())
}]>, "silu, sigmoid or none">;

def Attn_KFormat : StringBasedAttr<CPred<[{
  ::llvm::isa<::mlir::StringAttr>($_self) &&
  ::llvm::is_contained({"deepseek-v3.2", "deepseek-v4"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())
}]>, "deepseek-v3.2 or deepseek-v4">;

def Attn_Compute : StringBasedAttr<CPred<[{
  ::llvm::isa<::mlir::StringAttr>($_self) &&
  ::llvm::is_contained({"fp8", "int8", "mxfp4"}, ::llvm::cast<::mlir::StringAttr>($_self).getValue())
}]>, "fp8, int8 or mxfp4">;

def Attn_BlockSize : ConfinedAttr<I32Attr, [IntPositive, AttrConstraint<
    CPred<"::llvm::cast<::mlir::IntegerAttr>($_self).getInt() % 16 == 0">, "and a multiple of 16">]>;

def Attn_AttentionOp : VerifiedOp<Attn_Dialect, "attention", [Pure]> {
  let summary = "Softmax attention";
  let description = [{
    `q` is [B,Sq,H,D], `k` [B,Sk,Hk,D] and `v` [B,Sk,Hk,Dv], with H = `group` x Hk. The results are the output
    [B,Sq,H,Dv] and the log of the softmax's denominator [B,H,Sq], or as [B,H,Sq,2] two terms that add up to it.

    `roles` names each of the `extras`. With `q_offsets` and `kv_offsets` [B+1] the batch is packed: the other tensors
    lose their first axis, and sequence b has the rows from offset b up to offset b + 1. `q_lens` and `kv_lens` [B] say
    how many of a sequence's rows take part. `sinks` [H] are logits that join each denominator.

    A cache has no `kv_offsets`. Its sequence b is row `cache_rows`[b] of k and v, if given. Or they are pools of pages,
    which `block_table` [B,n] lists for each sequence, or `page_list` from `page_offsets`[b] on, the last of them with
    `last_page_lens`[b] keys. attn-fold-descales adds roles such as `k_descale`, and `out_descale` divides the output.

    A sequence is faulty if one of its offsets, lengths or rows lies outside what it addresses, and gives NaN. So does a
    query that sees a key in a page outside the pool.

    Each region takes the i32 values (b, h, q_idx, kv_idx, q_len, kv_len), and may be empty. `mask` yields whether the
    query sees the key. `span` ignores kv_idx and yields the first key that the query may see and the one after the
    last, from 0 to kv_len; neither may decrease as q_idx grows. A third value, the same for all queries, exempts that
    many keys from the first bound. A key is visible if both regions allow it. `score` also takes the scaled score, and
    yields the new one. `reuse_lists` is a formula: whether the workspace already holds the mask's block lists.

    With `listed_blocks` [B,H,blocks,n], each `q_block` queries see only the blocks of `kv_block` keys that their list
    names, among its first `list_lens` [B,H,blocks] entries. B may be 1, and H any divisor of the heads. `block_lens`
    takes effect through `mask`, and must cover the keys. `full_blocks` and `full_lens` are a second such list, in whose
    blocks `mask` does not apply. With `mask_bits`, a kernel of its own evaluates `mask` in the others.

    `dropout` has formulas for the rate, the seed and the offset. The two i64 of `dropout_state` are added to those two.

    With `v_in_k`, v is k itself, and a key's first Dv columns are its value. q may then have only those, and `q_rope` the
    others. With a `k_format`, the last axis of k counts bytes.

    With a `key_run` the keys are gathered. Each entry of `key_indices` [B,Sq,N] or [B,Sq,Hk,N] names a run of that many
    keys of the sequence, or of `key_slots` a run of the pool's slots. Without either, a query has its span. The slots of
    the pool `extra_k` that `extra_slots` names follow. `key_counts` and `extra_counts` [B,Sq] shorten the lists.

    `tiles` names the sizes of tile that get a kernel, in the order of their schedules; without it they are all large.
    With `batch_invariant`, a query's bits depend only on itself and on the keys that it sees.
    With `compute`, the op's own kernels round its factors to that type.
  }];
  let arguments = (ins AnyRankedTensor:$q, AnyRankedTensor:$k, AnyRankedTensor:$v, F32:$scale,
                       Variadic<AnyRankedTensor>:$extras, OptionalAttr<StrArrayAttr>:$roles,
                       ConfinedAttr<I32Attr, [IntPositive]>:$group, StrAttr:$rounding,
                       OptionalAttr<StrArrayAttr>:$dropout, OptionalAttr<StrAttr>:$reuse_lists,
                       UnitAttr:$v_in_k, OptionalAttr<Attn_KFormat>:$k_format,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$key_run,
                       OptionalAttr<Attn_BlockSize>:$q_block, OptionalAttr<Attn_BlockSize>:$kv_block,
                       UnitAttr:$mask_bits, OptionalAttr<Attn_Compute>:$compute,
                       OptionalAttr<I32Attr>:$q_descale_block, OptionalAttr<I32Attr>:$kv_descale_block,
                       UnitAttr:$batch_invariant, OptionalAttr<Attn_Tiles>:$tiles, OptionalAttr<StrAttr>:$schedule,
                       OptionalAttr<StrAttr>:$second_schedule);
  let results = (outs AnyRankedTensor:$out, AnyRankedTensor:$lse);
  let regions = (region MaxSizedRegion<1>:$mask, MaxSizedRegion<1>:$span, MaxSizedRegion<1>:$score);
  let assemblyFormat = [{
    $q `,` $k `,` $v `scale` $scale (`with` `(` $extras^ `:` type($extras) `)`)?
    (`mask` $mask^)? (`span` $span^)? (`score` $score^)? attr-dict-with-keyword
    `:` type($q) `,` type($k) `,` type($v) `->` type($out) `,` type($lse)
  }];
}

def Attn_DescaleOp : VerifiedOp<Attn_Dialect, "descale", [Pure]> {
  let summary = "The real values of a tensor of FP8 or si8: its own times a descale";
  let description = [{
    The descale is [1] or [B,Hk]; `per_page`, [pages,Hk]; or `per_token`, shaped like the tensor without its last axis.
    With `per_block`, each serves that many tokens of a sequence, and it is [B,H,blocks]. If the tensor is packed it is
    [H,blocks], and attention's `q_block_offsets` or `kv_block_offsets` say where each sequence's blocks start.
  }];
  let arguments = (ins AnyRankedTensor:$stored, AnyRankedTensor:$descale, UnitAttr:$per_page, UnitAttr:$per_token,
                       OptionalAttr<ConfinedAttr<I32Attr, [IntPositive]>>:$per_block);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$stored `by` $descale attr-dict `:` type($stored) `,` type($descale) `->` type($result)";
}

def Attn_ReadOp : VerifiedOp<Attn_Dialect, "read", [Pure]> {
  let summary = "In a region, one element of an input; each index is clamped, a byte becomes i1 and a float f32";
  let description = [{
    With `covers`, an axis that q_idx or kv_idx indexes must have size 1 or be as long as the sequence, which is else
    faulty.
  }];
  let arguments = (ins AnyRankedTensor:$tensor, Variadic<AnyTypeOf<[I32, I64]>>:$indices, UnitAttr:$covers);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32]>:$result);
  let assemblyFormat = "$tensor `[` $indices `]` attr-dict `:` type($tensor) `[` type($indices) `]` `->` type($result)";
}

def Attn_YieldOp : Op<Attn_Dialect, "yield", [Pure, Terminator]> {
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

include "Rows.td"
include "GatedDelta.td"
include "Gradients.td"
include "Indexer.td"
