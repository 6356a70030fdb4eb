// RUN: attnc-opt %s -allow-unregistered-dialect -split-input-file -verify-diagnostics

%q = "test.value"() : () -> tensor<?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{[batch, length, heads, head size]}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x?xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{fixed head sizes}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x?xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x128xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{same head size in q and k}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x128xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x128xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{same head size in v and the output}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x128xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{of one floating-point type}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{needs the LSE as f32}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{must round by}}
%out, %lse = attn.attention %q, %k, %v scale %s attributes {group = 1 : i32, rounding = "up"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{needs a mask that}}
%out, %lse = attn.attention %q, %k, %v scale %s mask {
^bb0(%b: i32, %h: i32, %i: i32, %j: i32, %q_len: i32, %kv_len: i32):
  attn.yield %j : i32
} attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%q = "test.value"() : () -> tensor<?x?x?x64xbf16>
%k = "test.value"() : () -> tensor<?x?x?x64xbf16>
%v = "test.value"() : () -> tensor<?x?x?x64xbf16>
%s = "test.value"() : () -> f32
// expected-error @+1 {{needs a span that}}
%out, %lse = attn.attention %q, %k, %v scale %s span {
^bb0(%b: i32, %h: i32, %i: i32, %j: i32, %q_len: i32, %kv_len: i32):
  attn.yield %j : i32
} attributes {group = 1 : i32, rounding = "nearest-even"}
    : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>

// -----

%k, %d = "test.values"() : () -> (tensor<?x?x?x64xbf16>, tensor<1xf32>)
// expected-error @+1 {{must go from FP8 or si8 to f32}}
%real = attn.descale %k by %d : tensor<?x?x?x64xbf16>, tensor<1xf32> -> tensor<?x?x?x64xf32>

// -----

%k, %d = "test.values"() : () -> (tensor<?x?x?x64xf8E4M3FN>, tensor<1xf32>)
// expected-error @+1 {{needs an f32 descale of two axes}}
%real = attn.descale %k by %d {per_page} : tensor<?x?x?x64xf8E4M3FN>, tensor<1xf32> -> tensor<?x?x?x64xf32>
