# ruff: noqa: F821  (lit defines config and lit_config)
import os
import shutil

import lit.formats

build = os.path.abspath(lit_config.params["build"])
config.name = "attnc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_exec_root = os.path.join(build, "test", "lit")
config.environment["PATH"] = os.pathsep.join(
    [os.path.join(build, "bin"), lit_config.params["llvm"], os.environ["PATH"]]
)
config.environment["ATTNC_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
config.substitutions.append(("%examples", os.path.join(os.path.dirname(__file__), "..", "..", "examples")))
if shutil.which("ptxas"):
    config.available_features.add("ptxas")
