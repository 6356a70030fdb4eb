// RUN: attnc-opt %s -split-input-file -attn-analyse-mask | FileCheck %s

// A window is two bounds, and leaves no mask.
// CHECK-LABEL: attn.graph
// CHECK-NOT: mask
// CHECK: span {
// CHECK: %[[BEGIN:.*]] = arith.minsi {{.*}} : i32
// CHECK: %[[END:.*]] = arith.minsi {{.*}} : i32
// CHECK: attn.yield %[[BEGIN]], %[[END]]
attn.graph {
  %q = attn.input "q" {aligned} : tensor<?x?x?x64xbf16>
  %s = attn.scalar "scale" : f32
  %out, %lse = attn.attention %q, %q, %q scale %s mask {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32, %q_len: i32, %kv_len: i32):
    %width = arith.constant 128 : i32
    %causal = arith.cmpi sle, %j, %i : i32
    %distance = arith.subi %i, %j : i32
    %near = arith.cmpi slt, %distance, %width : i32
    %both = arith.andi %causal, %near : i1
    attn.yield %both : i1
  } attributes {group = 1 : i32, rounding = "nearest-even"} : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>
}

// -----

// A bound that falls as the query's index grows stays in the mask.
// CHECK-LABEL: attn.graph
// CHECK: mask {
// CHECK: arith.addi
// CHECK: %[[REST:.*]] = arith.cmpi slt
// CHECK-NEXT: attn.yield %[[REST]]
// CHECK: span {
// CHECK: arith.minsi
attn.graph {
  %q = attn.input "q" {aligned} : tensor<?x?x?x64xbf16>
  %s = attn.scalar "scale" : f32
  %out, %lse = attn.attention %q, %q, %q scale %s mask {
  ^bb0(%b: i32, %h: i32, %i: i32, %j: i32, %q_len: i32, %kv_len: i32):
    %causal = arith.cmpi sle, %j, %i : i32
    %sum = arith.addi %i, %j : i32
    %corner = arith.cmpi slt, %sum, %kv_len : i32
    %both = arith.andi %causal, %corner : i1
    attn.yield %both : i1
  } attributes {group = 1 : i32, rounding = "nearest-even"} : tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16>, tensor<?x?x?x64xbf16> -> tensor<?x?x?x64xbf16>, tensor<?x?x?xf32>
}
