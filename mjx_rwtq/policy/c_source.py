"""Generates a policy's C source file, which depends only on libm, and compiles and runs it to verify it."""

import collections
import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np

from mjx_rwtq.errors import RunError
from mjx_rwtq.policy import operations as ops
from mjx_rwtq.policy.operations import Arrays, Operation, Reference
from mjx_rwtq.policy.policy import Policy

_MAX_STRING_LENGTH = 4095  # The longest string literal that a C99 compiler must accept.
_ITEMS_PER_LINE = 8
_COMPILERS = "cc", "gcc", "clang"  # Not $CC, which may be a cross-compiler for the robot.

_EXPRESSIONS = {
    **{name: f"{name}f({{0}})" for name in ("floor", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos")},
    "abs": "fabsf({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "powf({0}, {1})",
    # `fmaxf` and `fminf` discard NaN, so a faulty sensor would produce a plausible action.
    "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "less": "{0} < {1} ? 1.0f : 0.0f",
    "equal": "{0} == {1} ? 1.0f : 0.0f",
    "where": "{0} != 0.0f ? {1} : {2}",
}
_SUM_LOOP = """\
for (long g = 0; g < {groups}; g++) {{
    const float *x = {x} + g * {length};
    float total = 0.0f;
    for (long i = 0; i < {length}; i++) total += x[i];
    {result}[g] = total;
}}"""
_MAX_LOOP = """\
for (long g = 0; g < {groups}; g++) {{
    const float *x = {x} + g * {length};
    long best = 0;
    for (long i = 1; i < {length} && !isnan(x[best]); i++)
        if (x[i] > x[best] || isnan(x[i])) best = i;
    {result}[g] = {value};
}}"""
# The inner loop iterates along a row, which a compiler can vectorize without reordering a sum.
_MATMUL_LOOP = """\
for (long r = 0; r < {rows}; r++) {{
    const float *a = {a} + r * {k}, *b = {b} + r / {m} * {k} * {n};
    float *row = {result} + r * {n};
    for (long j = 0; j < {n}; j++) row[j] = 0.0f;
    for (long i = 0; i < {k}; i++) {{
        const float factor = a[i];
        for (long j = 0; j < {n}; j++) row[j] += factor * b[i * {n} + j];
    }}
}}"""
_EMPTY_PROGRAM = b"#include <math.h>\n#include <stdio.h>\nint main(void) { return 0; }\n"
_TEST_DRIVER = """
#include <stdio.h>
int main(void) {{
    static float observation[{0}_OBSERVATION_SIZE], action[{0}_ACTION_SIZE], workspace[{0}_WORKSPACE_SIZE];
    while (fread(observation, sizeof observation, 1, stdin) == 1) {{
        {1}_act(observation, action, workspace);
        fwrite(action, sizeof action, 1, stdout);
    }}
    return 0;
}}
"""


def get_symbol_prefix(path: Path) -> str:
    """Derive the prefix of the C symbols from the file name, so that a program can link several policies."""
    words = re.findall(r"[a-z0-9]+", path.stem.lower())
    return "_".join(words if words and words[0][0].isalpha() else ["policy", *words])


def generate_c_source(policy: Policy, prefix: str) -> bytes:
    """Return the C file. User-supplied strings appear in it only as escaped literals."""
    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters.update(string_literal=_format_string, char_array=_format_chars, number_array=_format_array)
    text = jinja.from_string(resources.files(__package__).joinpath("policy.c.jinja").read_text()).render(
        prefix=prefix,
        PREFIX=prefix.upper(),
        metadata=policy.metadata,
        metadata_json=json.dumps(policy.get_export_metadata()),
        body=_FunctionBody(*policy.get_forward_pass(), policy.metadata["observation_size"], prefix),
    )
    return text.encode("ascii")


def _format_string(text: str) -> str:
    """Return a UTF-8 string literal. Question marks are escaped, because two of them can start a trigraph."""

    def escape_byte(byte: int) -> str:
        if chr(byte) in '"\\?':
            return f"\\{chr(byte)}"
        return chr(byte) if ord(" ") <= byte <= ord("~") else f"\\{byte:03o}"

    return '"' + "".join(map(escape_byte, text.encode(errors="replace"))) + '"'


def _format_chars(text: str) -> str:
    """Return the initializer of a `char` array, for ASCII `text` of any length."""
    is_short = len(text) <= _MAX_STRING_LENGTH
    return _format_string(text) if is_short else _format_initializer([*map(str, text.encode()), "0"])


def _format_array(array: np.ndarray) -> str:
    """Return the initializer of a numeric array. NumPy prints the shortest digits that round-trip."""
    return _format_initializer([f"{x}f" if array.dtype.kind == "f" else x for x in array.astype(str)])


def _format_initializer(items: Sequence[str]) -> str:
    lines = (", ".join(items[k : k + _ITEMS_PER_LINE]) for k in range(0, len(items), _ITEMS_PER_LINE))
    return "{\n    " + ",\n    ".join(lines) + "\n}"


class _FunctionBody:
    """The C statements that compute `action` from `observation`, with intermediate results in `workspace`."""

    def __init__(self, operations: Sequence[Operation], arrays: Arrays, input_size: int, prefix: str) -> None:
        index_names = {operation.inputs[1] for operation in operations if operation.name == "take"}
        constants = {
            name: arrays[name].astype(np.int32 if name in index_names else np.float32).ravel()
            for name in ops.list_constant_reads(operations)
        }
        sizes = ops.infer_result_sizes(operations, constants, input_size)
        offsets, self.workspace_size = _allocate_workspace(operations, sizes)

        # The constants are numbered, because their names need not be valid identifiers.
        self.constants = {f"{prefix}_constant_{k}": array for k, array in enumerate(constants.values())}
        self._symbols: dict[Reference, str] = {ops.INPUT: "observation"}
        self._symbols.update(zip(constants, self.constants, strict=True))
        self._sizes: dict[Reference, int] = {ops.INPUT: input_size}
        self._sizes.update((name, array.size) for name, array in constants.items())

        self.lines: list[str] = []
        for index, operation in enumerate(operations):
            self._symbols[index], self._sizes[index] = f"v{index}", sizes[index]
            self.lines.append(f"float *const v{index} = workspace + {offsets[index]};")
            self.lines += self._emit_operation(index, operation).splitlines()
        self.lines.append(_emit_loop(sizes[-1], f"action[i] = v{len(sizes) - 1}[i]"))

    def _emit_operation(self, index: int, operation: Operation) -> str:
        name, refs, shape = operation
        result, size = self._symbols[index], self._sizes[index]
        inputs = [self._symbols[ref] for ref in refs]
        if name in ops.ELEMENTWISE_ARITY:
            elements = (f"{self._symbols[ref]}[{'i' if self._sizes[ref] > 1 else 0}]" for ref in refs)
            return _emit_loop(size, f"{result}[i] = {_EXPRESSIONS[name].format(*elements)}")
        if name in ops.REDUCTIONS:
            loop = _SUM_LOOP if name == "sum" else _MAX_LOOP
            value = "(float)best" if name == "argmax" else "x[best]"
            return loop.format(result=result, x=inputs[0], groups=shape[0], length=shape[1], value=value)
        if name == "matmul":
            (groups, m, k, n), (a, b) = shape, inputs
            return _MATMUL_LOOP.format(result=result, a=a, b=b, rows=groups * m, m=m, k=k, n=n)
        if name == "take":
            return _emit_loop(size, f"{result}[i] = {inputs[0]}[{inputs[1]}[i]]")
        copies, offset = [], 0  # The remaining operation is concat.
        for ref in refs:
            copies.append(_emit_loop(self._sizes[ref], f"{result}[{offset} + i] = {self._symbols[ref]}[i]"))
            offset += self._sizes[ref]
        return "\n".join(copies)


def _emit_loop(count: int, statement: str) -> str:
    return f"for (long i = 0; i < {count}; i++) {statement};"


def _allocate_workspace(operations: Sequence[Operation], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return each result's offset, and the total size. A result's memory is reused after its last use."""
    last_use = {ref: index for index, operation in enumerate(operations) for ref in operation.inputs}
    free_offsets: dict[int, list[int]] = collections.defaultdict(list)  # By size.
    offsets, end = [], 0
    for index, (operation, size) in enumerate(zip(operations, sizes, strict=True)):
        offsets.append(free_offsets[size].pop() if free_offsets[size] else end)
        end = max(end, offsets[index] + size)
        for ref in dict.fromkeys(operation.inputs):
            if isinstance(ref, int) and last_use[ref] == index:
                free_offsets[sizes[ref]].append(offsets[ref])
    return offsets, end


def find_compiler() -> str | None:
    """Return a C compiler whose executables run on this machine, if there is one."""
    for compiler in _COMPILERS:
        try:
            _compile_and_run(compiler, _EMPTY_PROGRAM, b"")
        except (OSError, subprocess.CalledProcessError):
            continue
        return compiler
    return None


def run_c_policy(source: bytes, prefix: str, observations: np.ndarray, compiler: str) -> np.ndarray:
    """Compile `source`, and map `observations` [batch, observation_size] to actions [batch, action_size]."""
    program = source + _TEST_DRIVER.format(prefix.upper(), prefix).encode()
    try:
        output = _compile_and_run(compiler, program, observations.astype(np.float32).tobytes())
    except subprocess.CalledProcessError as error:
        stderr = " ".join(error.stderr.decode(errors="replace").split())
        cause = stderr[:300] or f"exit code {error.returncode}"
        raise RunError(
            f"the C file failed to compile or run with {compiler} ({cause}), and was not written"
        ) from error
    return np.frombuffer(output, np.float32).reshape(len(observations), -1)


def _compile_and_run(compiler: str, program: bytes, stdin: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        source, binary = Path(directory, "verify.c"), Path(directory, "verify")
        source.write_bytes(program)
        subprocess.run([compiler, "-std=c99", source, "-o", binary, "-lm"], capture_output=True, check=True)
        return subprocess.run([binary], input=stdin, capture_output=True, check=True).stdout
