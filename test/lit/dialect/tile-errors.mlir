// RUN: attnc-opt %s -allow-unregistered-dialect -split-input-file -verify-diagnostics

// expected-error @+1 {{needs three formulas in its grid}}
tile.kernel @k attributes {grid = ["1"], schedule = ""} {
^bb0:
}

// -----

// expected-error @+1 {{needs a size and a stride for each axis}}
%t = tile.tensor "q.data" {sizes = ["1"], strides = ["1"]} : memref<?x64xbf16>

// -----

%i = arith.constant 0 : i32
%t = "test.value"() : () -> memref<?x64xbf16>
// expected-error @+1 {{must look into a tile.tensor}}
%v = tile.view %t[%i, %i] rows %i {row_axis = 0 : i32} : memref<?x64xbf16> -> memref<?x64xbf16>

// -----

%i = arith.constant 0 : i32
%t = tile.tensor "q.data" {sizes = ["q.size0", "64"], strides = ["q.stride0", "1"]} : memref<?x64xbf16>
// expected-error @+1 {{needs an origin on each}}
%v = tile.view %t[%i] rows %i {row_axis = 0 : i32} : memref<?x64xbf16> -> memref<?x64xbf16>

// -----

%i = arith.constant 0 : i32
%t = tile.tensor "q.data" {sizes = ["q.size0", "64"], strides = ["q.stride0", "1"]} : memref<?x64xbf16>
// expected-error @+1 {{as its row axis}}
%v = tile.view %t[%i, %i] rows %i {row_axis = 2 : i32} : memref<?x64xbf16> -> memref<?x64xbf16>

// -----

%i = arith.constant 0 : i32
%t = tile.tensor "q.data" {sizes = ["q.size0", "64"], strides = ["q.stride0", "1"]} : memref<?x64xbf16>
// expected-error @+1 {{must keep the tensor's element type}}
%v = tile.view %t[%i, %i] rows %i {row_axis = 0 : i32} : memref<?x64xbf16> -> memref<?x64xf16>

// -----

%i = arith.constant 0 : i32
%t = tile.tensor "q.data" {sizes = ["q.size0", "64"], strides = ["q.stride0", "1"]} : memref<?x64xbf16>
// expected-error @+1 {{as its columns}}
%v = tile.view %t[%i, %i] rows %i {row_axis = 0 : i32} : memref<?x64xbf16> -> memref<?x32xbf16>

// -----

%i = arith.constant 0 : i32
%a = "test.value"() : () -> memref<?x64xbf16>
// expected-error @+1 {{must keep the view's element type}}
%r = tile.load %a[%i] : memref<?x64xbf16> -> tensor<32x64xf32>

// -----

%i = arith.constant 0 : i32
%a = "test.value"() : () -> memref<?x64xbf16>
// expected-error @+1 {{must cover all the view's columns}}
%r = tile.fetch %a[%i] : memref<?x64xbf16> -> memref<32x32xbf16, "shared">

// -----

%i = arith.constant 0 : i32
%v = "test.value"() : () -> memref<?x64xbf16>
%a = "test.value"() : () -> tensor<32x32xbf16>
// expected-error @+1 {{must cover all the view's columns}}
tile.store %v[%i], %a : memref<?x64xbf16>, tensor<32x32xbf16>

// -----

%a = "test.value"() : () -> memref<32x64xbf16, "shared">
// expected-error @+1 {{must keep the slot's shape}}
%r = tile.read %a : memref<32x64xbf16, "shared"> -> tensor<32x32xbf16>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
// expected-error @+1 {{must keep the tile's shape and element type}}
%r = tile.write %a : tensor<32x32xbf16> -> memref<32x64xbf16, "shared">

// -----

%a = "test.value"() : () -> tensor<32x64xf32>
// expected-error @+1 {{must swap the tile's sizes}}
%r = tile.transpose %a : tensor<32x64xf32> -> tensor<32x64xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
%b = "test.value"() : () -> tensor<32x32xf16>
// expected-error @+1 {{factors of one element type}}
%r = tile.mma %a, %b : tensor<32x32xbf16>, tensor<32x32xf16> -> tensor<32x32xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
%b = "test.value"() : () -> memref<64x32xbf16, "shared">
// expected-error @+1 {{agree on the contracted axis}}
%r = tile.mma %a, %b : tensor<32x32xbf16>, memref<64x32xbf16, "shared"> -> tensor<32x32xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
%b = "test.value"() : () -> tensor<32x32xbf16>
// expected-error @+1 {{f32 tile of the product's shape}}
%r = tile.mma %a, %b : tensor<32x32xbf16>, tensor<32x32xbf16> -> tensor<32x64xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
%b = "test.value"() : () -> tensor<32x32xbf16>
%c = "test.value"() : () -> tensor<32x1xf32>
// expected-error @+1 {{addend of the result's type}}
%r = tile.mma %a, %b plus %c : tensor<32x1xf32> : tensor<32x32xbf16>, tensor<32x32xbf16> -> tensor<32x32xf32>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{one argument for each tile}}
%r = tile.map(%a) {
^bb0(%x: f32, %y: f32):
  tile.yield %x : f32
} : (tensor<4x4xf32>) -> tensor<4x4xf32>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{arguments of its tiles' element types}}
%r = tile.map(%a) {
^bb0(%x: i32):
  tile.yield %x : i32
} : (tensor<4x4xf32>) -> tensor<4x4xi32>

// -----

%a = "test.value"() : () -> tensor<4x2xf32>
// expected-error @+1 {{broadcast to the result's shape}}
%r = tile.map(%a) {
^bb0(%x: f32):
  tile.yield %x : f32
} : (tensor<4x2xf32>) -> tensor<4x4xf32>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{must yield the result's element type}}
%r = tile.map(%a) {
^bb0(%x: f32):
  tile.yield %x : f32
} : (tensor<4x4xf32>) -> tensor<4x4xi32>

// -----

// expected-error @+1 {{single row or column of i32}}
%r = tile.iota : tensor<4x4xi32>

// -----

%a = "test.value"() : () -> tensor<32x64xf32>
// expected-error @+1 {{must keep the tile's shape}}
%r = tile.cast "truncate" %a : tensor<32x64xf32> -> tensor<32x32xbf16>

// -----

%a = "test.value"() : () -> tensor<32x32xf16>
// expected-error @+1 {{between f32 and another}}
%r = tile.cast "truncate" %a : tensor<32x32xf16> -> tensor<32x32xbf16>

// -----

%a = "test.value"() : () -> tensor<32x32xf32>
// expected-error @+1 {{must round by}}
%r = tile.cast "up" %a : tensor<32x32xf32> -> tensor<32x32xbf16>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{a sum or a max}}
%r = tile.reduce "min" %a : tensor<4x4xf32> -> tensor<4x1xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xbf16>
// expected-error @+1 {{works on f32}}
%r = tile.reduce "sum" %a : tensor<32x32xbf16> -> tensor<32x1xbf16>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{keep the rows and divide the columns}}
%r = tile.reduce "sum" %a : tensor<4x4xf32> -> tensor<4x3xf32>

// -----

%a = "test.value"() : () -> tensor<4x4xf32>
// expected-error @+1 {{start of the result's type}}
%r = tile.reduce "sum" %a from %a : tensor<4x4xf32> : tensor<4x4xf32> -> tensor<4x1xf32>

// -----

%a = "test.value"() : () -> tensor<4x1xf32>
// expected-error @+1 {{needs a tile of i1}}
%r = tile.any %a : tensor<4x1xf32>

// -----

// expected-error @+1 {{maps one index to two}}
%t = tile.tensor "k.data" {sizes = ["1", "1", "1"], strides = ["1", "1", "1"]} : memref<?x?x64xbf16> pages {
^bb0(%row: i32):
  tile.yield %row : i32
}

// -----

%i = arith.constant 0 : i32
%v, %t = "test.values"() : () -> (memref<?x128xf32>, tensor<32x64xf32>)
// expected-error @+1 {{needs a view and a tile of f32, with all the view's columns}}
tile.accumulate %v[%i], %t : memref<?x128xf32>, tensor<32x64xf32>

// -----

%t = "test.value"() : () -> tensor<4x24xf32>
// expected-error @+1 {{needs widths that are powers of two}}
%r = tile.reshape %t : tensor<4x24xf32> -> tensor<3x32xf32>

// -----

%t = "test.value"() : () -> tensor<8x4xf32>
// expected-error @+1 {{as many for each hand}}
%r = tile.deal %t {hands = 3 : i32} : tensor<8x4xf32> -> tensor<8x4xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xsi8>
// expected-error @+1 {{or i32 for si8}}
%p = tile.mma %a, %a : tensor<32x32xsi8>, tensor<32x32xsi8> -> tensor<32x32xf32>

// -----

%a = "test.value"() : () -> tensor<32x32xi8>
%s = "test.value"() : () -> tensor<32x4xi32>
// expected-error @+1 {{needs two i32 of scales for each row}}
%p = tile.mma %a, %a plus %s, %s : tensor<32x4xi32>, tensor<32x4xi32> {transposed} : tensor<32x32xi8>, tensor<32x32xi8> -> tensor<32x32xf32>
