// The gated delta rule's ops, which Attn.td includes. dialect/gated_delta.h numbers their operands.

class Attn_DeltaOp<string mnemonic, dag own> : VerifiedOp<Attn_Dialect, mnemonic, [Pure, AttrSizedOperandSegments]> {
  let arguments = !con((ins AnyRankedTensor:$k, AnyRankedTensor:$v, AnyRankedTensor:$g,
                            Optional<AnyRankedTensor>:$cu_seqlens, Optional<AnyRankedTensor>:$state,
                            Optional<AnyRankedTensor>:$slots, Optional<AnyRankedTensor>:$write_slots,
                            Optional<AnyRankedTensor>:$from_zero, Optional<I32>:$pad_slot),
                       own,
                       (ins ConfinedAttr<I32Attr, [IntPositive]>:$group, UnitAttr:$tiled, UnitAttr:$v_first,
                            StrAttr:$rounding, OptionalAttr<StrAttr>:$schedule));
  string sequences = [{
    (`cu_seqlens` $cu_seqlens^)? (`state` $state^)? (`slots` $slots^)? (`write_slots` $write_slots^)?
    (`from_zero` $from_zero^)? (`pad_slot` $pad_slot^)? attr-dict `:` functional-type(operands, results)
  }];
}

def Attn_GatedDeltaOp : Attn_DeltaOp<"gated_delta",
    (ins AnyRankedTensor:$q, AnyRankedTensor:$beta, F32:$scale, Optional<AnyRankedTensor>:$a_log,
         Optional<AnyRankedTensor>:$dt_bias, UnitAttr:$l2norm, UnitAttr:$beta_sigmoid, UnitAttr:$beta_doubled,
         UnitAttr:$recurrent)> {
  let summary = "The gated delta rule";
  let description = [{
    For each token in turn, a value head's K x V state becomes S = exp(g) S, then S + beta k (v - S^T k)^T, and the
    output is scale S^T q. `q` and `k` are [B,T,H,K], `v` is [B,T,HV,V] with HV = `group` x H, and `g` and `beta` are
    [B,T,HV]. Value head h reads key head h / `group`, or h % H if `tiled`. States are [N,HV,K,V], or [N,HV,V,K] if
    `v_first`. With `slots`, `state` is a pool, and the second result is that pool after the writes.

    `recurrent` asks for one token at a time, which is the only way to a state for each token.
  }];
  let results = (outs AnyRankedTensor:$out, AnyRankedTensor:$final_state);
  let assemblyFormat = [{
    $q `,` $k `,` $v `,` $g `,` $beta `scale` $scale (`a_log` $a_log^)? (`dt_bias` $dt_bias^)?
  }] # sequences;
}

def Attn_DeltaScanOp : Attn_DeltaOp<"delta_scan", (ins AnyRankedTensor:$w, UnitAttr:$base2)> {
  let summary = "The gated delta rule's serial stage";
  let description = [{
    For each 64 tokens in turn, the state S is a snapshot, the new values are N = v - w S, and S becomes
    exp(g_last) S + sum exp(g_last - g) k N^T. `g` is summed from the chunk's start, and with `base2` it is a log to
    base 2. `w` is [B,T,HV,K], the snapshots are [B,chunks,HV,K,V], and the rest is as in `attn.gated_delta`.
  }];
  let results = (outs AnyRankedTensor:$v_new, AnyRankedTensor:$final_state, AnyRankedTensor:$snapshots);
  let assemblyFormat = "$k `,` $w `,` $v `,` $g" # sequences;
}
