include "Base.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::attnc::tile";
  let hasOperationAttrVerify = 1;
  let summary = "How one workgroup computes, with no vendor in it";
  let description = [{
    A tile is a matrix in the workgroup's registers: `tensor<RxCxT>`, whose encoding is its layout once it has one.
    A slot is a matrix in shared memory: `memref<RxCxT, "shared ...">`, whose memory space holds its layout.
    A view is a window of rows in device memory: `memref<?xCxT>`. Scalars use `arith` and `math`, and control flow uses
    `scf`. An `scf.for` marked `tile.sweep` is pipelined by the `tile.stage` attributes of its ops.
  }];
}

def Tile_Tile : Type<And<[2DTensorOf<[AnyType]>.predicate, HasStaticShapePred]>, "tile", "::mlir::RankedTensorType">;
def Tile_Slot : Type<And<[MemRefRankOf<[AnyType], [2]>.predicate, HasStaticShapePred]>, "slot", "::mlir::MemRefType">;
def Tile_Ring : Type<And<[MemRefRankOf<[AnyType], [3]>.predicate, HasStaticShapePred]>, "ring", "::mlir::MemRefType">;
def Tile_View : Type<And<[MemRefRankOf<[AnyType], [2]>.predicate, Neg<HasStaticShapePred>]>, "view",
                     "::mlir::MemRefType">;

//===- Control -===//

def Tile_KernelOp : ContainerOp<Tile_Dialect, "kernel", [IsolatedFromAbove, NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "The work of one workgroup; `grid` holds three formulas that count the work items";
  let description = [{
    Its tile.write ops share the first `written_bytes` of shared memory. One that `builds_lists` also runs in a launch that
    asks only for block lists. `rounds` is a formula for how many of a launch's rounds it runs in; without it, that is
    the first alone. Once tile-assign-work has run, the items are workgroups, perhaps in clusters. If it is
    `batch_invariant`, no row of a product may depend on the others. A kernel that may run for long has a formula
    that bounds its `megaflops`, from which tile-assign-work makes one for the workgroups of a `slice`.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrArrayAttr:$grid, StrAttr:$schedule,
                       OptionalAttr<I32Attr>:$written_bytes, OptionalAttr<I32Attr>:$cluster, UnitAttr:$builds_lists,
                       UnitAttr:$batch_invariant, OptionalAttr<StrAttr>:$rounds,
                       OptionalAttr<StrAttr>:$megaflops, OptionalAttr<StrAttr>:$slice);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$sym_name attr-dict-with-keyword $body";
}

def Tile_WorkOp : Op<Tile_Dialect, "work", [Pure]> {
  let summary = "This work item's coordinate along one axis of the grid; items start with axis 0 running fastest";
  let arguments = (ins ConfinedAttr<I32Attr, [IntMinValue<0>, IntMaxValue<2>]>:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
}

def Tile_RoundOp : Op<Tile_Dialect, "round", [Pure]> {
  let summary = "Which of the launch's rounds this is, from 0";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_SliceStartOp : Op<Tile_Dialect, "slice_start", [Pure]> {
  let summary = "How many workgroups the launch's earlier slices of this kernel have had";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_ItemCountOp : Op<Tile_Dialect, "item_count", [HasParent<"KernelOp">]> {
  let summary = "Only the first `count` work items exist, and the later ones cost less";
  let description = [{
    The items lie along axis 0, and no op before this one asks for an item's coordinates. `workers` is a formula for how
    many workgroups are likely to find work.
  }];
  let arguments = (ins I32:$count, StrAttr:$workers);
  let assemblyFormat = "$count attr-dict";
}

def Tile_StartsLateOp : Op<Tile_Dialect, "starts_late", [Pure]> {
  let summary = "A hint: this item and its neighbours started at different times, and should end together";
  let results = (outs I1:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_UniformOp : Op<Tile_Dialect, "uniform", [Pure]> {
  let summary = "The same scalar, with a hint to keep it once for each wave rather than for each lane";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Tile_ParamOp : Op<Tile_Dialect, "param", [Pure]> {
  let summary = "A formula that the host evaluates at launch";
  let arguments = (ins StrAttr:$formula);
  let results = (outs AnyTypeOf<[I32, I64, F32]>:$result);
  let assemblyFormat = "$formula attr-dict `:` type($result)";
}

def Tile_YieldOp : Op<Tile_Dialect, "yield", [Pure, Terminator, ParentOneOf<["MapOp", "TensorOp"]>]> {
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
}

//===- Memory -===//

def Tile_TensorOp : VerifiedOp<Tile_Dialect, "tensor", [Pure]> {
  let summary = "A tensor in device memory, given by formulas; strides count elements";
  let description = [{
    With `pages`, the first two axes are a pool of pages and their rows. A view's rows run along the second, and the
    region maps each one's index to its page and its row there, which must both lie inside the tensor. It also yields
    whether the row is lost. Such a row reads as zeros, or with `lost_is_nan` as NaN. With a `second` pool, it
    then yields whether the row lies in that one.
  }];
  let arguments = (ins StrAttr:$address, StrArrayAttr:$sizes, StrArrayAttr:$strides, UnitAttr:$aligned,
                       UnitAttr:$lost_is_nan, Optional<AnyMemRef>:$second);
  let results = (outs AnyMemRef:$result);
  let regions = (region MaxSizedRegion<1>:$pages);
  let assemblyFormat = "$address (`or` $second^ `:` type($second))? attr-dict `:` type($result) (`pages` $pages^)?";
}

def Tile_ViewOp : VerifiedOp<Tile_Dialect, "view", [Pure]> {
  let summary = "`rows` rows of a tensor, from `origin` on along `row_axis`";
  let description = [{
    The columns are the tensor's last axis, which is contiguous, from the origin to its end. In an aligned tensor they
    must start at a multiple of 16 bytes. If the rows run along that axis there is one column.
    Reading outside the view gives zeros and touches no memory; writing outside it does nothing.

    After the origin come `mask_words` more words, with a bit for each row of a tile that is read from the view, lowest
    first. A row whose bit is clear counts as outside.
  }];
  let arguments = (ins AnyMemRef:$tensor, I32:$rows, Variadic<I32>:$origin, I32Attr:$row_axis,
                       OptionalAttr<I32Attr>:$mask_words);
  let results = (outs Tile_View:$result);
  let assemblyFormat = "$tensor `[` $origin `]` `rows` $rows attr-dict `:` type($tensor) `->` type($result)";
}

def Tile_ElementOp : VerifiedOp<Tile_Dialect, "element", [Pure]> {
  let summary = "One element of a tensor that the kernel does not write, as attn.read gives it; it must have some";
  let arguments = (ins AnyMemRef:$tensor, Variadic<AnyTypeOf<[I32, I64]>>:$indices);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32]>:$result);
  let assemblyFormat = "$tensor `[` $indices `]` attr-dict `:` type($tensor) `[` type($indices) `]` `->` type($result)";
}

def Tile_LoadOp : VerifiedOp<Tile_Dialect, "load", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a view from `row` on into a tile";
  let arguments = (ins Tile_View:$view, I32:$row, UnitAttr:$accumulated, UnitAttr:$transposed);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$view `[` $row `]` attr-dict `:` type($view) `->` type($result)";
}

def Tile_StoreOp : VerifiedOp<Tile_Dialect, "store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a tile to a view from `row` on";
  let arguments = (ins Tile_View:$view, I32:$row, Tile_Tile:$value);
  let assemblyFormat = "$view `[` $row `]` `,` $value attr-dict `:` type($view) `,` type($value)";
}

def Tile_AccumulateOp : VerifiedOp<Tile_Dialect, "accumulate", [MemoryEffects<[MemWrite]>]> {
  let summary = "Adds an f32 tile to a view from `row` on, atomically";
  let description = [{
    The view must have all the tile's rows, with no gaps between them. The order of the elements within those rows is
    the target's, and only a `tile.load` of the same rows that is marked `accumulated` undoes it. That load is
    `transposed` if the tile was the transpose of a product. Where the target's products need more columns than the view
    has, the tile may have them, and they are dropped.
  }];
  let arguments = (ins Tile_View:$view, I32:$row, Tile_Tile:$value);
  let assemblyFormat = "$view `[` $row `]` `,` $value attr-dict `:` type($view) `,` type($value)";
}

def Tile_Index : AnyTypeOf<[I32, Tile_Tile]>;

def Tile_GatherOp : VerifiedOp<Tile_Dialect, "gather", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a tensor at one index for each axis: an i32, or a tile of them that is broadcast to the result";
  let description = [{
    An element outside the tensor is zero and touches no memory. `run`, a power of two, promises that in each such
    group of columns only the last index changes, counting up from a multiple of `run`. With `doubled`, the last index
    is halved, so that each element fills two columns. With `repeated`, no index changes within a run, and one element fills it.
  }];
  let arguments = (ins AnyMemRef:$tensor, Variadic<Tile_Index>:$indices, I32Attr:$run, UnitAttr:$doubled,
                       UnitAttr:$repeated);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $tensor `[` $indices `]` attr-dict `:` type($tensor) `[` type($indices) `]` `->` type($result)
  }];
}

def Tile_StripOp : VerifiedOp<Tile_Dialect, "strip", [Pure]> {
  let summary = "What tile.element reads at each place of a tile, unconverted, with the last index counting up by column";
  let description = [{
    The last index is an i32, which is that of column 0. Each other is an i32, or a column of them. Where strides,
    alignment and bounds allow it, neighbours are read together.
  }];
  let arguments = (ins AnyMemRef:$tensor, Variadic<Tile_Index>:$indices);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $tensor `[` $indices `]` attr-dict `:` type($tensor) `[` type($indices) `]` `->` type($result)
  }];
}

def Tile_ScatterOp : VerifiedOp<Tile_Dialect, "scatter", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a tile to the elements that a gather would read, apart from those outside the tensor";
  let description = [{ With `adds`, it adds an f32 tile to them atomically. }];
  let arguments = (ins AnyMemRef:$tensor, Tile_Tile:$value, Variadic<Tile_Index>:$indices, I32Attr:$run,
                       UnitAttr:$adds);
  let assemblyFormat = [{
    $tensor `[` $indices `]` `,` $value attr-dict `:` type($tensor) `[` type($indices) `]` `,` type($value)
  }];
}

def Tile_FetchOp : VerifiedOp<Tile_Dialect, "fetch", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a view from `row` on into a slot; a `direct` copy bypasses the registers";
  let description = [{ One that `follows` reads no memory: it takes the registers of the fetch before it, of the same rows. }];
  let arguments = (ins Tile_View:$view, I32:$row, UnitAttr:$direct, UnitAttr:$follows);
  let results = (outs Tile_Slot:$result);
  let assemblyFormat = "$view `[` $row `]` attr-dict `:` type($view) `->` type($result)";
}

def Tile_PrefetchOp : Op<Tile_Dialect, "prefetch"> {
  let summary = "Starts those of `rows` rows from `row` on that a view has for the cache, if the target can";
  let arguments = (ins Tile_View:$view, I32:$row, ConfinedAttr<I32Attr, [IntPositive]>:$rows);
  let assemblyFormat = "$view `[` $row `]` attr-dict `:` type($view)";
}

def Tile_WriteOp : VerifiedOp<Tile_Dialect, "write", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a tile to a slot, at `offset` in the kernel's `written_bytes`";
  let arguments = (ins Tile_Tile:$tile, OptionalAttr<I32Attr>:$offset);
  let results = (outs Tile_Slot:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_ReadOp : VerifiedOp<Tile_Dialect, "read", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a slot into a tile";
  let arguments = (ins Tile_Slot:$slot);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$slot attr-dict `:` type($slot) `->` type($result)";
}

def Tile_SpreadOp : VerifiedOp<Tile_Dialect, "spread", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads a slot into a wider tile: each column `repeats` times, and all of them over again while there is room";
  let description = [{ All the widths are powers of two. }];
  let arguments = (ins Tile_Slot:$slot, ConfinedAttr<I32Attr, [IntPositive]>:$repeats);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$slot attr-dict `:` type($slot) `->` type($result)";
}

def Tile_CountOp : VerifiedOp<Tile_Dialect, "count", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "A histogram: for each element n of a tile, adds 1 to element n of a slot, counted row by row";
  let description = [{ Only the elements from 0 up to `bins` count. The slot is that of a tile.write, and both hold i32. }];
  let arguments = (ins Tile_Slot:$slot, Tile_Tile:$tile, I32Attr:$bins);
  let assemblyFormat = "$tile `in` $slot attr-dict `:` type($tile) `,` type($slot)";
}

//===- Arithmetic -===//

def Tile_MmaOp : VerifiedOp<Tile_Dialect, "mma", [MemoryEffects<[MemRead]>]> {
  let summary = "a x b + addend in f32, on the matrix cores; `transposed` takes b's transpose, `left_transposed` a's";
  let description = [{ Where the target multiplies straight from a slot, a's may have spare columns, which are left out.
    With `once`, only the first of the waves that hold copies of the result needs the right one.
    With `exchange`, those waves may each take a part of the depth instead, and add up the parts through the buffer of
    that number. All waves must then run it, and no other product with that number, once in each round of a sweep.

    Factors of si8 give i32. With `permuted`, b is transposed and its depth has the order of `mma_depth_order`.

    `more` is any addend, after any two tiles with the scales of MXFP4. Each i8 of a and of the transposed b then holds two values.
    A row of scales is two i32, and byte n of column c is the exponent of the row's block 2n + c. }];
  let arguments = (ins AnyTypeOf<[Tile_Tile, Tile_Slot]>:$a, AnyTypeOf<[Tile_Tile, Tile_Slot]>:$b,
                       Variadic<Tile_Tile>:$more, UnitAttr:$transposed, UnitAttr:$left_transposed, UnitAttr:$permuted,
                       UnitAttr:$once, OptionalAttr<I32Attr>:$exchange);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $a `,` $b (`plus` $more^ `:` type($more))? attr-dict `:` type($a) `,` type($b) `->` type($result)
  }];
}

def Tile_MapOp : VerifiedOp<Tile_Dialect, "map", [Pure, SingleBlock]> {
  let summary = "Applies a scalar region to each element; an operand with one row or one column is broadcast";
  let description = [{ A region with a `weight`, in instructions, is too large to repeat for each element of a lane. }];
  let arguments = (ins Variadic<Tile_Tile>:$tiles, OptionalAttr<I32Attr>:$weight);
  let results = (outs Tile_Tile:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "`(` $tiles `)` $body attr-dict `:` functional-type($tiles, $result)";
}

def Tile_IotaOp : VerifiedOp<Tile_Dialect, "iota", [Pure]> {
  let summary = "0, 1, 2 and so on, along a single row or column";
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_TransposeOp : VerifiedOp<Tile_Dialect, "transpose", [Pure]> {
  let summary = "Swaps rows and columns, which only changes the layout";
  let arguments = (ins Tile_Tile:$tile);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_ReshapeOp : VerifiedOp<Tile_Dialect, "reshape", [Pure]> {
  let summary = "The same elements, row by row, in rows of another width; both widths are powers of two";
  let arguments = (ins Tile_Tile:$tile);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_DealOp : VerifiedOp<Tile_Dialect, "deal", [Pure]> {
  let summary = "Deals the rows out to so many `hands` in turn, which then follow each other";
  let arguments = (ins Tile_Tile:$tile, ConfinedAttr<I32Attr, [IntMinValue<1>]>:$hands);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_SwapOp : VerifiedOp<Tile_Dialect, "swap", [Pure]> {
  let summary = "Exchanges each even column with the next";
  let arguments = (ins Tile_Tile:$tile);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_CastOp : VerifiedOp<Tile_Dialect, "cast", [Pure]> {
  let summary = "Converts to or from f32; with `ignore_nan`, what a NaN becomes does not matter";
  let description = [{
    FP8 rounds to nearest even whatever `rounding` says, and saturates; with `ignore_nan`, what a value beyond its range
    becomes does not matter either. So it is with si8, which saturates at 127 on both sides and has no NaN.

    With `as_bits`, a value is a number on the family's scale `bytes`. The nearest whole number, which must be below 128, is
    the bits of the FP8 result. A negative one gives 0.
  }];
  let arguments = (ins Tile_Tile:$tile, StrAttr:$rounding, UnitAttr:$ignore_nan, UnitAttr:$as_bits);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$rounding $tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_ReduceOp : VerifiedOp<Tile_Dialect, "reduce", [Pure]> {
  let summary = "The sum or the maximum of each row, joined with `start` if given";
  let description = [{
    A result with several columns holds partial results. With one for each lane that shares the row, in any wave, it
    costs no exchange between lanes. With fewer, lanes of one wave are joined. Which elements each column covers is the
    layout's choice. With `fused`, an element that is a product need not be rounded before it is added.

    Where `mma_sums_bytes` says so, FP8 that is held as a product's left factor can be summed to one column of f32.
  }];
  let arguments = (ins StrAttr:$kind, Tile_Tile:$tile, Optional<Tile_Tile>:$start, UnitAttr:$fused);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$kind $tile (`from` $start^ `:` type($start))? attr-dict `:` type($tile) `->` type($result)";
}

def Tile_ScanOp : VerifiedOp<Tile_Dialect, "scan", [Pure]> {
  let summary = "For each element of a tile of i32, the sum of those before it in its row; and the sum of each row";
  let arguments = (ins Tile_Tile:$tile);
  let results = (outs Tile_Tile:$before, Tile_Tile:$sums);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($before) `,` type($sums)";
}

def Tile_ExtractOp : VerifiedOp<Tile_Dialect, "extract", [Pure]> {
  let summary = "The one element of a tile, as a scalar";
  let arguments = (ins Tile_Tile:$tile);
  let results = (outs AnyTypeOf<[I32, F32]>:$result);
  let assemblyFormat = "$tile attr-dict `:` type($tile) `->` type($result)";
}

def Tile_AnyOp : VerifiedOp<Tile_Dialect, "any", [Pure]> {
  let summary = "Whether any flag is set among the rows that are held together";
  let description = [{
    Each wave answers for its own rows, so the result may only guard row-wise work that does no harm where no flag is
    set. With `beyond`, the tile is of f32, and an element whose magnitude is larger than that counts as a set flag.
  }];
  let arguments = (ins Tile_Tile:$flags, OptionalAttr<F32Attr>:$beyond);
  let results = (outs I1:$result);
  let assemblyFormat = "$flags attr-dict `:` type($flags)";
}

def Tile_BitOp : Op<Tile_Dialect, "bit", [Pure]> {
  let summary = "Each of the numbers from 0 to 31 at once; what follows from it may only be used by a `ballot`";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_BallotOp : Op<Tile_Dialect, "ballot", [Pure]> {
  let summary = "A word whose bit n is the flag that follows if `bit` is n";
  let arguments = (ins I1:$flag);
  let results = (outs I32:$result);
  let assemblyFormat = "$flag attr-dict";
}

//===- Pipelining: what `fetch` becomes -===//

class Tile_OnRingOp<string mnemonic, string text> : Op<Tile_Dialect, mnemonic> {
  let summary = text;
  let arguments = (ins Tile_Ring:$ring);
  let assemblyFormat = "$ring attr-dict `:` type($ring)";
}

def Tile_RingOp : Op<Tile_Dialect, "ring"> {
  let summary = "A queue of slots: each of the next four ops takes them in order";
  let description = [{
    One that `overlays` starts where the ring before it does, since the two are never in use together. The copies into
    one that `follows` take what the latest copy into the ring before it has loaded.
  }];
  let arguments = (ins UnitAttr:$direct, UnitAttr:$overlays, UnitAttr:$follows);
  let results = (outs Tile_Ring:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_AsyncCopyOp : Op<Tile_Dialect, "async_copy"> {
  let summary = "Starts a copy into the next slot. Unless `wanted`, it reads nothing and nobody will acquire it";
  let arguments = (ins Tile_Ring:$ring, Tile_View:$view, I32:$row, I1:$wanted);
  let assemblyFormat = "$ring `,` $view `[` $row `]` `if` $wanted attr-dict `:` type($ring) `,` type($view)";
}

def Tile_LookUpOp : Op<Tile_Dialect, "look_up"> {
  let summary = "Starts to read where the pages of the ring's next copy lie, which must be of this view and row";
  let arguments = (ins Tile_Ring:$ring, Tile_View:$view, I32:$row);
  let assemblyFormat = "$ring `,` $view `[` $row `]` attr-dict `:` type($ring) `,` type($view)";
}

def Tile_WaitOp : Tile_OnRingOp<"wait", "Finishes this wave's share of the oldest copy; the next `barrier` publishes it"> {
  let description = [{ After the `last` one, no copy that is still in flight is wanted. }];
  let arguments = (ins Tile_Ring:$ring, UnitAttr:$last);
}

def Tile_AcquireOp : Op<Tile_Dialect, "acquire"> {
  let summary = "The oldest filled slot";
  let arguments = (ins Tile_Ring:$ring);
  let results = (outs Tile_Slot:$result);
  let assemblyFormat = "$ring attr-dict `:` type($ring) `->` type($result)";
}

def Tile_ReleaseOp : Tile_OnRingOp<"release", "This wave is done with the oldest acquired slot">;

def Tile_FlushOp : Tile_OnRingOp<"flush", "Drops the copies that were not wanted, which leaves the ring empty">;

def Tile_BarrierOp : Op<Tile_Dialect, "barrier"> {
  let summary = "Waits for all waves: what they have waited for becomes visible, and what they have released free";
  let description = [{
    With `half`, only that half of the waves takes part, and the other meets it at its next barrier. With `stores`, a
    `load` after it also sees what any of the waves stored in a tensor before it.
  }];
  let arguments = (ins OptionalAttr<ConfinedAttr<I32Attr, [IntMinValue<0>, IntMaxValue<1>]>>:$half, UnitAttr:$stores);
  let assemblyFormat = "attr-dict";
}
