// RUN: not attnc-opt %s -allow-unregistered-dialect -tile-assign-layouts 2>&1 | FileCheck %s

// The right factor would go through shared memory, behind a barrier that the other wave might never reach.
// CHECK: a tile cannot change its layout in a branch that only some waves take
module attributes {attn.target = "gfx942"} {
  tile.kernel @skipped attributes {grid = ["1", "1", "1"], schedule = "waves=2 mma=32"} {
    %i = arith.constant 0 : i32
    %view = "test.view"() : () -> memref<?x64xbf16>
    %q = tile.load %view[%i] : memref<?x64xbf16> -> tensor<64x64xbf16>
    %s = tile.mma %q, %q {transposed} : tensor<64x64xbf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
    %large = tile.any %s {beyond = 1.0 : f32} : tensor<64x64xf32>
    scf.if %large {
      %p = tile.cast "truncate" %s : tensor<64x64xf32> -> tensor<64x64xbf16>
      %o = tile.mma %q, %p : tensor<64x64xbf16>, tensor<64x64xbf16> -> tensor<64x64xf32>
    }
  }
}
