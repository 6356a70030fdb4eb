// attnc-opt: runs any of the compiler's passes on IR text.
#include "mlir/CAPI/IR.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

extern "C" void register_passes();
extern "C" void register_dialects(MlirDialectRegistry);

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  register_passes();
  register_dialects(wrap(&registry));
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, "attnc's passes\n", registry));
}
