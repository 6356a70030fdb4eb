// The attn ops that work on rows. A row is one head of one token, in a tensor of [batch, length, heads, columns] or,
// packed, of [tokens, heads, columns].

// A row op makes each row from the same row of its first operand. `attn-fuse` says where it runs: on the attention
// kernel's "query" or "output", or among the "rows" of the op that stores it.
class Attn_RowOp<string mnemonic, string text, dag more> : VerifiedOp<Attn_Dialect, mnemonic, [Pure]> {
  let summary = text;
  let arguments = !con((ins AnyRankedTensor:$rows), more, (ins OptionalAttr<StrAttr>:$fused));
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Attn_PlaceOp : Attn_RowOp<"place", "Parts packed rows into sequences", (ins AnyRankedTensor:$offsets)> {
  let description = [{
    A row's place is its token's index in its sequence. For a query, or a row that is appended to its sequence, it is
    `q_pos`; the op that takes those rows knows their sequences itself.
  }];
}

def Attn_RmsNormOp : Attn_RowOp<"rms_norm", "rows / sqrt(mean of squares + epsilon) x (weight + offset)",
    (ins AnyRankedTensor:$weight, F32:$epsilon, F32:$offset, Variadic<AnyType>:$more)> {
  let description = [{
    `more` may be a second weight and the i32 count of places that take it instead. With a weight of [heads, columns]
    the mean spans all the heads of a token, and `more` is the rows' `attn.token_factors`.
  }];
}

def Attn_RotaryOp : Attn_RowOp<"rotary", "Turns pairs of columns by the angles of the row's position",
    (ins AnyRankedTensor:$cos, AnyRankedTensor:$sin, Optional<AnyRankedTensor>:$positions, UnitAttr:$interleaved,
         UnitAttr:$backwards)> {
  let description = [{
    The tables are [positions, pairs]. Pair i is columns i and i + pairs, or if `interleaved` 2i and 2i + 1. The position
    is the row's place unless `positions` has one for each token. A row whose position the tables lack becomes NaN, but
    a given position of -1 leaves it as it is.
    `backwards` negates the sines, which takes a gradient back through the row op, and leaves such a row as it is.
  }];
}

def Attn_GateOp : Attn_RowOp<"gate", "rows x activation(gate), which by default is the sigmoid",
    (ins AnyRankedTensor:$gate, OptionalAttr<Attn_Activation>:$activation)>;

def Attn_CastOp : Attn_RowOp<"cast", "Rounds to another floating-point type, or to si8", (ins)>;

def Attn_QuantiseOp : Attn_RowOp<"quantise", "rows / descale in FP8 or si8, saturating",
    (ins AnyRankedTensor:$descale, ConfinedAttr<I32Attr, [IntPositive]>:$group, UnitAttr:$per_page)> {
  let description = [{ `descale` is [1] or [batch, heads / group]. With `per_page` its rows are an append's pages. }];
}

def Attn_ResidualOp : VerifiedOp<Attn_Dialect, "residual", [Pure]> {
  let summary = "What attention's output, perhaps behind a gate, lost by being rounded to its type";
  let arguments = (ins AnyRankedTensor:$rows);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

class Attn_RowKernel<string mnemonic, string text> : VerifiedOp<Attn_Dialect, mnemonic, [Pure]> {
  let summary = text;
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Attn_MaterialiseOp : Attn_RowKernel<"materialise", "Stores the results of row ops, all in one kernel"> {
  let description = [{ A result that is no output of the graph lies in the workspace. }];
  let arguments = (ins Variadic<AnyRankedTensor>:$values, UnitAttr:$aligned);
}

def Attn_TokenFactorsOp : Attn_RowKernel<"token_factors", "1 / sqrt(mean of a token's squares + epsilon) for each row"> {
  let arguments = (ins AnyRankedTensor:$rows, F32:$epsilon);
}

def Attn_AppendOp : Attn_RowKernel<"append", "Writes new rows into two caches, and gives the caches"> {
  let description = [{
    A cache is [pages, page size, heads, columns], and `roles` names each of the `extras`. `slots` says where each token
    goes, counted through the pages. Otherwise the roles are those of `attn.attention`, with the new rows for queries,
    and these become the last of their sequences. A token that would fall outside the caches is skipped. With
    `v_in_k`, the values and their cache are the keys and theirs.

    With `k_token_descale` or `v_token_descale`, the op quantises each of those rows itself, and writes its descale there.
  }];
  let arguments = (ins AnyRankedTensor:$new_k, AnyRankedTensor:$k, AnyRankedTensor:$new_v, AnyRankedTensor:$v,
                       Variadic<AnyRankedTensor>:$extras, StrArrayAttr:$roles, UnitAttr:$aligned,
                       UnitAttr:$v_in_k, OptionalAttr<Attn_KFormat>:$k_format);
}

def Attn_FindDescaleOp : Attn_RowKernel<"find_descale", "The descale that takes the largest finite value to FP8's"> {
  let description = [{ The result is as `attn.quantise` takes it. It is 1 where all values are zero. }];
  let arguments = (ins AnyRankedTensor:$rows, ConfinedAttr<I32Attr, [IntPositive]>:$group, TypeAttr:$fp8);
}

def Attn_MergeOp : Attn_RowKernel<"merge", "The output and LSE of attention over all keys, from those over parts"> {
  let description = [{
    The operands are an output and an LSE for each part, or one such pair with the parts along a first axis. A part
    whose LSE is infinite counts for nothing, whatever its output holds. Any LSE may have a last axis of two terms.
  }];
  let arguments = (ins Variadic<AnyRankedTensor>:$parts, StrAttr:$rounding);
}
