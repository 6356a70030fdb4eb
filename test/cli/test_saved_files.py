"""Files as people and their libraries save them, and names that must stay mere text."""

import json
import os
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from harness import COMMAND, EXAMPLES, attnc, check, check_tensors, linux_only, load, normal_qkv, report, save

SIM = "sim:gfx942"


def graph(*words, **options):
    return attnc("compile", *words, target="gfx942", emit="attn", **options).stdout


@pytest.mark.parametrize("example", ["documents", "padded", "qwen3-next-block", "gdr-decode"])
def test_an_untidy_problem_file_means_the_same(example, tmp_path):
    def untidy(line):
        key, _, value = line.partition(" = ")
        is_expression = key in ("mask", "score", "fill", "tensor", "scalar")
        return f"\t{key.upper().replace('-', '_')}\t=\t{value if is_expression else value.upper()}  # why\r\n\r\n"

    clean = EXAMPLES / f"{example}.attn"
    lines = [untidy(line) for line in clean.read_text().splitlines() if not line.startswith("#")]
    (tmp_path / "saved.attn").write_bytes("".join(lines).encode("utf-8-sig"))
    assert graph(tmp_path / "saved.attn") == graph(clean)


def test_a_type_as_pytorch_prints_it():
    assert graph(head_dim=8, dtype="torch.float16") == graph(head_dim=8, dtype="fp16")


def test_a_fill_spells_its_tensor_as_the_operand_does():
    def picture(name):
        return attnc("inspect", head_dim=8, seq_q=256, operand=name, fill=f"{name}: i1 < 128").stdout

    assert "# 2 full, + 0 partial, . 2 empty" in picture("Key-Mask") == picture("key_mask")


def test_a_problem_through_a_pipe(tmp_path):
    def compile_piped(*flags):
        command = [*COMMAND, "compile", "-", "--head-dim=8", "--target=gfx942", *flags]
        return subprocess.run(command, input="causal\n", capture_output=True, text=True, cwd=tmp_path)

    assert compile_piped("--emit=attn").stdout == graph(head_dim=8, causal=True)
    assert "no regular file" in compile_piped("-o", "k.bundle").stderr and not os.listdir(tmp_path)


# ---- The safetensors library ----


def test_every_type_comes_from_the_library(tmp_path):
    values = {"a": np.float16(0.5), "c": np.float32(-3), "d": np.int32(7), "e": np.int64(2**33), "f": np.True_}
    tensors = {name: np.full((2, 1), value) for name, value in values.items()}
    tensors |= {name: np.zeros((1, 1, 1, 8), ml_dtypes.bfloat16) for name in "qkv"} | {"n": np.array(100, np.int32)}
    safetensors.numpy.save_file(tensors, tmp_path / "in", metadata={'"\\\né😀': "\0\x1b{}😀"})
    score = "a[1, 0] + c[1, 0] + d[1, 0] + e[1, 0] / 2147483648 + f[1, 0] + n"
    attnc("run", device=SIM, input=tmp_path / "in", score=score, scalar="n", output=tmp_path / "out")
    assert safetensors.numpy.load_file(tmp_path / "out")["lse"].item() == pytest.approx(109.5)


@pytest.mark.parametrize(
    ("device", "fp8", "file_type"),
    [("sim:gfx942", ml_dtypes.float8_e4m3fnuz, "F8_E4M3FNUZ"), ("sim:gfx950", ml_dtypes.float8_e4m3fn, "F8_E4M3")],
)
def test_fp8_goes_to_and_from_the_library(device, fp8, file_type, tmp_path):
    x = np.linspace(-9, 9, 64).reshape(1, 2, 1, 32).astype(fp8)
    inputs = {"q": np.zeros_like(x[:, :1]), "k": x[:, :1], "v": x[:, 1:]}
    safetensors.numpy.save_file(inputs, tmp_path / "in")
    attnc("run", device=device, input=tmp_path / "in", operand="out:fp8", output=tmp_path / "out")
    out = dict(safetensors.deserialize((tmp_path / "out").read_bytes()))["out"]
    assert (out["dtype"], out["shape"], bytes(out["data"])) == (file_type, [1, 1, 1, 32], x[:, 1:].tobytes())


def test_empty_tensors_go_to_and_from_the_library(tmp_path):
    inputs = {name: x.astype(np.float16) for name, x in normal_qkv(0, 3, head_dim=8).items()}
    safetensors.numpy.save_file(inputs, tmp_path / "in")
    attnc("run", device=SIM, input=tmp_path / "in", output=tmp_path / "out")
    outputs = safetensors.numpy.load_file(tmp_path / "out")
    assert (outputs["out"].shape, outputs["lse"].shape) == ((1, 0, 1, 8), (1, 1, 0))


# ---- Names ----

# What recipes, the IR, the compiler and other problems call their own things.
LOADED_WORDS = (
    "device units data size0 heads seq_q batch ceil_div kernel arg i32 ptr func return arg0 attention_forward "
    "mask bias key_mask sinks dout dq cu_seqlens_q seqlens_k block_table q_descale softcap window_left dropout_seed "
    "slots k_new rotary_cos"
)
LOADED_NAMES = LOADED_WORDS.split()


def test_a_tensor_may_have_a_name_that_means_something_elsewhere(tmp_path):
    weights = {name: (np.full(3, place + 1), "f32") for place, name in enumerate(LOADED_NAMES)}
    inputs = {name: 0 * x for name, x in normal_qkv(1, 1, head_dim=8).items()} | weights
    outputs = check_tensors(SIM, tmp_path, inputs, score=" + ".join(f"{name}[kv_idx]" for name in LOADED_NAMES))
    assert outputs["lse"].item() == pytest.approx(sum(range(len(LOADED_NAMES) + 1)))


def test_such_a_name_changes_no_made_up_data(tmp_path):
    def lse(name):
        problem = {"head_dim": 8, "seq_q": 1, "seq_k": 40, "operand": "cache_seqlens", "batch": 2}
        attnc("run", device=SIM, **problem, tensor=f"{name}:i32:1", output=tmp_path / "out")
        return load(tmp_path / "out")["lse"]

    assert np.array_equal(lse("kv_indptr"), lse("mine"))


def test_a_scalar_may_have_such_a_name(tmp_path):
    names = LOADED_NAMES[:8] + LOADED_NAMES[16:]
    inputs = save(tmp_path / "in", {name: 0 * x for name, x in normal_qkv(1, 1, head_dim=8).items()})
    scalars = [f"{name}={place + 1}" for place, name in enumerate(names)]
    check(SIM, input=inputs, scalar=scalars, score=" + ".join(names), output=tmp_path / "out")
    assert load(tmp_path / "out")["lse"].item() == pytest.approx(sum(range(len(names) + 1)))


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a b", "a.data", "%s%n", "../a", "a}", "é"])
def test_a_name_is_only_letters_and_digits(name):
    done = attnc("compile", head_dim=8, tensor=f"{name}:f32:1", target="gfx942", status=2)
    assert f"the name '{name}' must be" in done.stderr


def test_an_expression_over_several_lines_is_one_in_json():
    assert report("run", device=SIM, head_dim=8, seq_q=1, mask="kv_idx %\r\n\t2 == 0")["problem"].endswith(
        "mask kv_idx % 2 == 0"
    )


def test_a_message_passes_on_no_control_characters(tmp_path):
    path = save(tmp_path / "in", normal_qkv(1, 1, head_dim=8) | {"\x1b[2J\r%n": [0]})
    assert "'?[2J?%n'" in attnc("run", device=SIM, input=path, status=2).stderr


@pytest.mark.parametrize("stem", ["llama-3.1", "%n %s", "$(x) é", ".hidden", "x" * 242])
def test_a_code_object_is_named_after_its_file(stem, tmp_path):
    (tmp_path / f"{stem}.attn").write_text("op = merge\nhead-dim = 8\n")
    attnc("compile", f"{stem}.attn", target="GFX942", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == [f"{stem}.attn", f"{stem}.gfx942.hsaco"]


@linux_only
def test_a_file_name_that_is_no_utf8_spoils_no_json(tmp_path):
    done = attnc("run", device=SIM, head_dim=8, seq_q=1, json=True, output=tmp_path / os.fsdecode(b'\xff"'))
    assert json.loads(done.stdout)["device"] == SIM and os.listdir(os.fsencode(tmp_path)) == [b'\xff"']
