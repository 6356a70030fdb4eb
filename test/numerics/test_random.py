"""Seeded random problems that combine every feature. ATTNC_TEST_SEEDS picks them, as in 7,100-199."""

import os
import random
import shlex
import sys

import pytest
from random_problems import VARIATIONS, random_problem

from harness import DEVICES, attnc, check, find_device, fp8_type, save, target_of

QUICK_COUNT = 7


def seeds_for(device_index):
    """Unless they are chosen, each device gets seeds of its own."""
    chosen = os.environ.get("ATTNC_TEST_SEEDS")
    if not chosen:
        return range(device_index * QUICK_COUNT, (device_index + 1) * QUICK_COUNT)
    spans = [span.split("-") for span in chosen.split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


CASES = sorted((seed, name) for index, name in enumerate(DEVICES) for seed in seeds_for(index))


def assert_widening_is_exact(tensors, found, options):
    """The command grants FP8's limit to any problem with an FP8 tensor. Keys and values alone must not need it."""
    in_fp8 = {name for name, (_, dtype) in tensors.items() if dtype.startswith("fp8")}
    if "q" in tensors and in_fp8 == {"k", "v"} and not any("fp8" in operand for operand in options["operand"]):
        assert found["check"]["out"]["error"] < found["check"]["out"]["limit"] / 5, found["check"]["out"]


def check_with_any_of(schedules, device, options):
    """Passes over the schedules that are refused, as `attnc tune` does."""
    for schedule in schedules:
        try:
            return check(device, **options, schedule=schedule)
        except pytest.fail.Exception as failure:
            if "\nattnc: schedule: " not in str(failure):
                raise
    return check(device, **options)


def other_schedules(seed, device, options):
    problem = {key: value for key, value in options.items() if key not in ("layout", "no_hints", "repeat")}
    _, *lines = attnc("compile", target=target_of(device), emit="schedules", **problem).stdout.splitlines()
    return random.Random(seed).sample(lines, len(lines))


def check_variation(seed, variation, device, inputs):
    tensors, options = random_problem(seed, variation, fp8_type(device), simulated=device.startswith("sim:"))
    options["input"] = save(inputs, tensors)
    tunes = (seed + variation) % 25 == 0 and "schedule" not in options and tensors.keys() & {"q", "w"}
    found = check_with_any_of(other_schedules(seed, device, options) if tunes else [], device, options)
    assert_widening_is_exact(tensors, found, options)
    inputs.unlink()
    return found


@pytest.mark.parametrize(("seed", "name"), CASES)
def test_random_problem(seed, name, tmp_path):
    device = find_device(name)
    try:
        for variation in range(VARIATIONS):
            check_variation(seed, variation, device, tmp_path / f"variation-{variation}.safetensors")
    except (AssertionError, pytest.fail.Exception) as failure:
        runner = shlex.join([sys.executable, "-m", "pytest", __file__])
        command = f"ATTNC_TEST_DEVICES={device} ATTNC_TEST_SEEDS={seed} {runner}"
        raise pytest.fail.Exception(f"{failure}\nTo repeat it: {command}", pytrace=False) from None
