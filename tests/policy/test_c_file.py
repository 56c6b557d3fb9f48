"""Export of a policy to C. `test_tracing.py` covers the C code of every operation."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mjx_rwtq
from mjx_rwtq import RunError
from mjx_rwtq.policy import c_source

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1_POLICY, FORMAT_2_POLICY = (
    FIXTURES / "format-1" / "policy.npz",
    FIXTURES / "policy-format-2" / "policy.npz",
)
C, CPP = ["cc", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]
STRICT_FLAGS = [
    "-O2",
    "-pedantic",
    "-Wall",
    "-Wextra",
    "-Wshadow",
    "-Wconversion",
    "-Wdouble-promotion",
    "-Werror",
]


def run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode()


def export_with_metadata(path, **metadata):
    policy = mjx_rwtq.load_policy(FORMAT_1_POLICY)
    modified = dataclasses.replace(policy, metadata=policy.metadata | metadata)
    path.with_suffix(".npz").write_bytes(modified.to_bytes())
    mjx_rwtq.export(path.with_suffix(".npz"), path)


@pytest.mark.parametrize("policy_path", [FORMAT_1_POLICY, FORMAT_2_POLICY])
def test_c_export_compiles_without_warnings_or_mutable_state(cli, tmp_path, policy_path):
    assert cli("export", policy_path, "--output", tmp_path / "old.c", "--json").json["max_error"] < 1e-5
    for compiler in CPP, C:
        run_command(tmp_path, *compiler, *STRICT_FLAGS, "-fno-stack-protector", "-c", "old.c")
    symbols = {line[17:] for line in run_command(tmp_path, "nm", "old.o").splitlines()}
    assert {symbol for symbol in symbols if symbol[0] not in "RrU"} == {"T old_act"}
    libm_symbols = {"cosf", "erff", "expf", "floorf", "logf", "powf", "sinf", "sqrtf", "tanhf"}
    memory_symbols = {"memcpy", "memmove", "memset"}  # A compiler may replace loops with these.
    assert {symbol[2:] for symbol in symbols if symbol[0] == "U"} <= libm_symbols | memory_symbols


@pytest.mark.parametrize("compiler", [C, CPP])
@pytest.mark.parametrize("extra_names", [0, 500], ids=["short", "long"])
def test_c_export_escapes_metadata_strings(tmp_path, compiler, extra_names):
    names = ['"; int x; /*', "*/ #error\n#error", "back\\", "??/", "é\t1", "{{ 1 }} %s", ""]
    names += ["hip"] * extra_names
    parts = [{"name": names[0], "size": 3}, {"name": names[1], "size": 1}]
    export_with_metadata(
        tmp_path / "odd.c", task="".join(names), actuators=names, observation_parts=parts, control_period=0.02
    )
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #define ODD_DECLARATIONS_ONLY
        #include "odd.c"
        int main(void) {
            printf("%s%c%g", odd_metadata, 0, ODD_CONTROL_PERIOD);
            for (int k = 0; k < ODD_ACTUATOR_COUNT; k++) printf("%c%s", 0, odd_actuators[k]);
            for (int k = 0; k < ODD_OBSERVATION_PART_COUNT; k++)
                printf("%c%s=%ld", 0, odd_observation_parts[k].name, odd_observation_parts[k].size);
        }
    """)
    run_command(tmp_path, *compiler, *STRICT_FLAGS, "main.c", "odd.c", "-lm")
    metadata, *printed = run_command(tmp_path, "./a.out").split("\0")
    assert printed == ["0.02", *names, f"{names[0]}=3", f"{names[1]}=1"]
    mjx_rwtq.export(tmp_path / "odd.npz", tmp_path / "odd.onnx")
    assert json.loads(metadata) == mjx_rwtq.load_policy(tmp_path / "odd.onnx").metadata


def test_docs_example_links_with_second_policy(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    (example,) = re.findall(r"```c\n(.*?)```", page, re.DOTALL)
    export_with_metadata(tmp_path / "hopper.c", actuators=["slide"], control_period=0.04)
    mjx_rwtq.export(FORMAT_2_POLICY, tmp_path / "other.c")
    (tmp_path / "main.c").write_text(f'#include "other.c"\n{example}')
    run_command(tmp_path, *C, "main.c", "-lm")
    name, action = run_command(tmp_path, "./a.out").split()
    assert name == "slide"
    assert float(action) == pytest.approx(mjx_rwtq.load_policy(FORMAT_1_POLICY)(np.zeros(4))[0], abs=1e-5)


@pytest.mark.parametrize("policy_path", [FORMAT_1_POLICY, FORMAT_2_POLICY])
def test_c_policy_matches_numpy_on_extreme_observations(policy_path):
    policy, observations = mjx_rwtq.load_policy(policy_path), np.diag([np.nan, np.inf, -1e30, 1e-40])
    actions = c_source.run_c_policy(c_source.generate_c_source(policy, "p"), "p", observations, "cc")
    assert np.isnan(actions[0]).all()
    np.testing.assert_allclose(actions, policy(observations), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "prefix"), [("Go1 walk-2.c", "go1_walk_2"), ("1.c", "policy_1"), ("_é*.c", "policy")]
)
def test_get_symbol_prefix_returns_valid_identifier(name, prefix):
    assert c_source.get_symbol_prefix(Path(name)) == prefix


def test_c_export_without_compiler_writes_unverified_file(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, out, err = cli("export", FORMAT_1_POLICY, "--output", tmp_path / "policy.c")
    assert code == 0 and "not verified" in out and "no C compiler" in err
    assert "void policy_act(" in (tmp_path / "policy.c").read_text()


def test_c_export_writes_nothing_when_compilation_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(c_source, "generate_c_source", lambda *_: b"#error broken\n")
    with pytest.raises(RunError, match=r"failed to compile or run with cc .*broken"):
        mjx_rwtq.export(FORMAT_1_POLICY, tmp_path / "policy.c")
    assert not (tmp_path / "policy.c").exists()
