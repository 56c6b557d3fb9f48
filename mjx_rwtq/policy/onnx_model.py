"""ONNX export of a policy, and inference with ONNX Runtime."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, load_model_from_string, numpy_helper

from mjx_rwtq.errors import InputError, check_format_version
from mjx_rwtq.policy.operations import INPUT, REDUCTIONS, Arrays, Operation, Reference, is_constant
from mjx_rwtq.policy.policy import FORMAT_VERSION, Policy, to_observation_array
from mjx_rwtq.policy.validation import validate_metadata

_OPSET, _IR_VERSION = 13, 7  # Supported by ONNX Runtime 1.6 and later.
_INPUT_NAME, _OUTPUT_NAME = "observation", "action"


class _OnnxGraphBuilder:
    """Values have shape [batch, size], and constants [size]. Each method returns its output's name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(self, value: ArrayLike, dtype: type) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_reshape(self, x: str, *row_shape: int) -> str:
        return self.add_node("Reshape", x, self.add_constant([-1, *row_shape], np.int64))

    def add_operation(self, operation: Operation, results: Mapping[Reference, str], constants: Arrays) -> str:
        (name, refs, shape), add, reshape = operation, self.add_node, self.add_reshape
        if name == "div" and is_constant(refs[0]) and constants[str(refs[0])].ravel().tolist() == [1]:
            # ONNX Runtime fuses Div(1, x) into a following Mul, and can drop that Mul's other input.
            return add("Reciprocal", results[refs[1]])
        is_dense = name == "matmul" and shape[0] == 1 and is_constant(refs[1])
        dtype = np.int64 if name == "take" else np.float32
        inputs = [
            self.add_constant(constants[str(ref)].reshape(shape[2:] if is_dense else -1), dtype)
            if is_constant(ref)
            else results[ref]
            for ref in refs
        ]
        if name == "matmul":
            groups, m, k, n = shape
            if is_dense and m == 1:
                return add("MatMul", *inputs)
            right = inputs[1] if is_dense else reshape(inputs[1], groups, k, n)
            return reshape(add("MatMul", reshape(inputs[0], groups, m, k), right), groups * m * n)
        if name in REDUCTIONS:
            if shape[0] == 1:
                return self._add_reduction(name, inputs[0], keepdims=1)
            return self._add_reduction(name, reshape(inputs[0], *shape), keepdims=0)
        if name in ("take", "concat"):
            return add("Gather" if name == "take" else "Concat", *inputs, axis=1)
        if name == "where":
            return add("Where", add("Cast", inputs[0], to=TensorProto.BOOL), *inputs[1:])
        result = add(name.title(), *inputs)
        return add("Cast", result, to=TensorProto.FLOAT) if name in ("less", "equal") else result

    def _add_reduction(self, name: str, x: str, keepdims: int) -> str:
        if name == "sum":
            return self.add_node("ReduceSum", x, self.add_constant([-1], np.int64), keepdims=keepdims)
        if name == "largest":
            return self.add_node("ReduceMax", x, axes=[-1], keepdims=keepdims)
        indices = self.add_node("ArgMax", x, axis=-1, keepdims=keepdims)
        return self.add_node("Cast", indices, to=TensorProto.FLOAT)


def to_onnx(policy: Policy) -> bytes:
    """Serialize `policy` as a model from raw observations to actions within the task's bounds."""
    builder, (operations, arrays) = _OnnxGraphBuilder(), policy.get_forward_pass()
    results: dict[Reference, str] = {INPUT: _INPUT_NAME}
    for index, operation in enumerate(operations):
        action = results[index] = builder.add_operation(operation, results, arrays)
    if policy.metadata["output"] == "argmax":
        action = builder.add_reshape(action)
    builder.add_node("Identity", action, output=_OUTPUT_NAME)

    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *arrays[example].shape[1:]])]
        for name, example in ((_INPUT_NAME, "probe_observations"), (_OUTPUT_NAME, "probe_actions"))
    )
    graph = helper.make_graph(builder.nodes, "policy", inputs, outputs, builder.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="mjx-rwtq")
    metadata_json = json.dumps(policy.get_export_metadata())
    helper.set_model_props(model, {"task": policy.metadata["task"], "mjx_rwtq": metadata_json})
    return model.SerializeToString()


class OnnxPolicy:
    """An exported ONNX model, with the same call signature and `metadata` as `Policy`."""

    def __init__(self, content: bytes, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The network is too small to benefit from threads.
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map["mjx_rwtq"])
            check_format_version(path, self.metadata.get("format_version"), FORMAT_VERSION)
            validate_metadata(self.metadata)
            # A test inference is not enough, because a later ReLU or clip can mask a NaN.
            for constant in load_model_from_string(content).graph.initializer:
                if not np.isfinite(numpy_helper.to_array(constant)).all():
                    raise ValueError(f"{constant.name} is not finite")
            self(np.zeros(self.metadata["observation_size"]))
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise InputError(f"{path} is corrupt or is not an mjx-rwtq policy; export it again") from error

    def __call__(self, observation: ArrayLike) -> np.ndarray:
        array = to_observation_array(observation, self.metadata)
        (actions,) = self._session.run([_OUTPUT_NAME], {_INPUT_NAME: array.reshape(-1, array.shape[-1])})
        actions = actions.reshape(array.shape[:-1] + actions.shape[1:])
        return actions.astype(np.int64)[()] if self.metadata["output"] == "argmax" else actions
