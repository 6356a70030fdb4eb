"""The simulator's loader on files that are odd, damaged or large."""

import struct

import numpy as np
import pytest

from harness import attnc
from sim.kernels import ARCHES, assemble, build

MARK = 0x12345678


def inspect(folder, image, **options):
    (folder / "kernel.hsaco").write_bytes(image)
    return attnc("inspect", folder / "kernel.hsaco", **options)


def with_words(arch, words):
    image = assemble(arch, f".fill {len(words)}, 4, {MARK}")
    return image.replace(struct.pack("<I", MARK) * len(words), np.array(words, "<u4").tobytes())


# Each is followed by three s_nop, so that the next is decoded from its start.
CRASHED_LLVM = {
    "a literal in VOP3": [0xD1010000, 0x000200FF],
    "a literal as a comparison's result": [0xD0E078FF, 0x008402FB],
    "a literal as v_readlane's result": [0xD28978FF, 0x00011D00],
    "a literal as a buffer's offset": [0xEB3CDEFD, 0xFF057EFF],
    "an SDWA source of no part": [0x115422F9, 0x0704202C],
    "an SDWA result of no part": [0x0A12B6F9, 0x0000176A],
    "v_madmk_f16 with 255": [0x49FFBD67, 0x000000FF],
    "a scaled MFMA of no register": [0xD3AC9800, 0x831E8018, 0xD3AE0AFD, 0x2004207D],
    "a scaled MFMA of no format": [0xD3ACE25E, 0xF1F6B0A2, 0xD3AE0CEA, 0xB895026E],
}


@pytest.mark.parametrize("arch", ARCHES)
def test_any_words_may_sit_among_the_code(arch, tmp_path):
    known = [word for words in CRASHED_LLVM.values() for word in words + [0xBF800000] * 3]
    random = np.random.default_rng(0).integers(0, 1 << 32, 20000)
    assert f"test ({arch})" in inspect(tmp_path, with_words(arch, [*known, *random])).stdout


def test_a_small_file_cannot_ask_for_much_memory(tmp_path):
    image = build("gfx942", "GLOBAL u32 table[1 << 27]; KERNEL test(void) {}")
    assert len(image) < 10000 and "64 MiB more than the file" in inspect(tmp_path, image, status=2).stderr


def test_a_workgroup_size_that_wraps_around(tmp_path):
    key = b".max_flat_workgroup_size"
    image = assemble("gfx942", "s_nop 0")
    start = image.index(key) + len(key)
    end = image.index(b"\xa4test", start)  # the kernel's name gives up the room
    image = image[:start] + b"\xce\xff\xff\xff\xff" + image[start + 3 : end] + b"\xa2te" + image[end + 5 :]
    assert "no readable metadata" in inspect(tmp_path, image, status=2).stderr


def test_each_of_many_kernels_has_its_own_code_and_metadata(tmp_path):
    source = "".join(
        f"__attribute__((amdgpu_flat_work_group_size(1, {64 * (1 + i % 16)}))) KERNEL k{i}(void) {{}}"
        for i in range(50)
    )
    lines = inspect(tmp_path, build("gfx942", source)).stdout.splitlines()
    assert sum(line.endswith(" 256 bytes of code") for line in lines) == 49  # the last also has the padding
    assert all(any(line.startswith(f"k{i} (gfx942), up to {64 * (1 + i % 16)} ") for line in lines) for i in range(50))
