"""What the tests of the wheels for Linux and for Windows share."""

import zipfile

# It takes a device and perhaps a cache folder, and needs nothing but attnc, not even NumPy.
# Equal keys make the output the mean of the values.
MEAN_OF_ONE_AND_THREE = """
import array, struct, sys, attnc
assert attnc.__file__.startswith(sys.prefix)
context = attnc.Context(sys.argv[1], cache_dir=sys.argv[2] if sys.argv[2:] else None)
plan = attnc.Plan(context, attnc.Problem(dtype="fp16", head_dim=64, unaligned=True))
rows = {"q": [0], "k": [0, 0], "v": [1, 3], "out": [9]}
data = {name: array.array("H", b"".join(struct.pack("e", x) * 64 for x in row)) for name, row in rows.items()}
start = {name: values.buffer_info()[0] for name, values in data.items()}
tensors = [attnc.Tensor(name, "fp16", (1, len(row), 1, 64), None, start[name]) for name, row in rows.items()]
with context.registered([range(start[name], start[name] + 128 * len(row)) for name, row in rows.items()]):
    plan.launch(attnc.Arguments(tensors))
print(set(struct.unpack("64e", data["out"])))
"""


def check_small_and_whole(wheel, platform, magic, programs, notices):
    """`programs` are all its files that start with `magic`, and `notices` the licences that only this platform has."""
    assert wheel.name.endswith(f"-py3-none-{platform}.whl") and wheel.stat().st_size < 60e6
    archive = zipfile.ZipFile(wheel)
    assert {name for name in archive.namelist() if archive.open(name).read(len(magic)) == magic} == programs
    licences = b"".join(archive.read(name) for name in archive.namelist() if ".dist-info/licenses/" in name).lower()
    for word in (b"llvm exceptions", b"jansson", b"xxhash", b"gcc runtime library exception", *notices):
        assert word in licences
    return archive
