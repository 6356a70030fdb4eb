// Training: the request for gradients, and the ops that `attn-differentiate` answers it with.

def Attn_GradientsOp : VerifiedOp<Attn_Dialect, "gradients", [Pure]> {
  let summary = "The gradients of some inputs of the graph, given those of its outputs";
  let description = [{
    The operands are pairs of an output and its gradient, and then an input for each result. With `deterministic`,
    the results have the same bits on every run.
  }];
  let arguments = (ins Variadic<AnyRankedTensor>:$values, UnitAttr:$deterministic);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
}

def Attn_AttentionGradOp : VerifiedOp<Attn_Dialect, "attention_grad", [Pure]> {
  let summary = "The way back through an attn.attention";
  let description = [{
    It has that op's operands, attributes and regions. The further roles are `out`, `lse`, `dout` and perhaps `dlse`.
    `score` yields the new score, its derivative by the old one and, for dbias, its derivative by the bias.

    The results are the gradients of q, k and v, and then those that `also` names: `bias` and `sinks`. That of the
    bias is summed over each axis of [B,H,Sq,Sk] that it lacks or has only one of.

    `schedule` is for the kernel that holds keys. If its order lacks the step `dv`, a second such kernel computes dV.
    If it lacks `dq`, or the op is `deterministic`, a kernel that holds queries computes dQ by `dq_schedule`.
  }];
  let arguments = (ins AnyRankedTensor:$q, AnyRankedTensor:$k, AnyRankedTensor:$v, F32:$scale,
                       Variadic<AnyRankedTensor>:$extras, StrArrayAttr:$roles, OptionalAttr<StrArrayAttr>:$also,
                       ConfinedAttr<I32Attr, [IntPositive]>:$group, StrAttr:$rounding, UnitAttr:$deterministic,
                       OptionalAttr<StrArrayAttr>:$dropout, OptionalAttr<StrAttr>:$reuse_lists,
                       OptionalAttr<StrAttr>:$schedule, OptionalAttr<StrAttr>:$dq_schedule);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region MaxSizedRegion<1>:$mask, MaxSizedRegion<1>:$span, MaxSizedRegion<1>:$score);
  let assemblyFormat = [{
    $q `,` $k `,` $v `scale` $scale `with` `(` $extras `:` type($extras) `)`
    (`mask` $mask^)? (`span` $span^)? (`score` $score^)? attr-dict-with-keyword
    `:` type($q) `,` type($k) `,` type($v) `->` type($results)
  }];
}
