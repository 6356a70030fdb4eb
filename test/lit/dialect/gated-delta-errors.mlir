// RUN: attnc-opt %s -allow-unregistered-dialect -split-input-file -verify-diagnostics

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{k and v of one type}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{the same in v and the output}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x128xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{g as [batch, length, value heads]}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %cu_seqlens, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{cu_seqlens as a list of integers}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale cu_seqlens %cu_seqlens
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x128xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{in the order that v_first gives}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even", v_first}
    : (tensor<?x?x?x128xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x128x64xf32>)

// -----

%k, %v, %g, %from_zero, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?xi8>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{integer slots and flags}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale from_zero %from_zero
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?xi8>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %state, %slots, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{a state, slots and a padding slot}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale state %state slots %slots
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %state, %slots, %pad_slot, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, i32, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{the pool back in its own type}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale state %state slots %slots pad_slot %pad_slot
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, i32, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xbf16>)

// -----

%k, %v, %g, %state, %slots, %write_slots, %pad_slot, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, tensor<?x?xi32>, i32, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{must be recurrent}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale state %state slots %slots write_slots %write_slots pad_slot %pad_slot
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x64x64xf32>, tensor<?xi32>, tensor<?x?xi32>, i32, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x128xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{q with the type and head size of k}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x128xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?xf32>, f32)
// expected-error @+1 {{beta as [batch}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale, %dt_bias = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32, tensor<?xf32>)
// expected-error @+1 {{a_log, and then dt_bias}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale dt_bias %dt_bias
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32, tensor<?xf32>)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %q, %beta, %scale = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
// expected-error @+1 {{only after its sigmoid}}
%results:2 = attn.gated_delta %q, %k, %v, %g, %beta scale %scale
    {group = 1 : i32, rounding = "nearest-even", beta_doubled}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, f32)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>)

// -----

%k, %v, %g, %w = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xf16>)
// expected-error @+1 {{w with the type and head size of k}}
%results:3 = attn.delta_scan %k, %w, %v, %g
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xf16>)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>, tensor<?x?x?x64x64xbf16>)

// -----

%k, %v, %g, %w = "test.values"()
    : () -> (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>)
// expected-error @+1 {{needs snapshots}}
%results:3 = attn.delta_scan %k, %w, %v, %g
    {group = 1 : i32, rounding = "nearest-even"}
    : (tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>, tensor<?x?x?x64xbf16>)
    -> (tensor<?x?x?x64xbf16>, tensor<?x?x64x64xf32>, tensor<?x?x64x64xf32>)
