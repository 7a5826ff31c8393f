"""Exporting a model to ONNX, and checking the graph's outputs against the PyTorch model's."""

import ast
import io
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from automed import bundle
from automed.bundle.predictor import OnnxModel
from automed.core.errors import AutomedError, describe_error
from automed.data.imaging.pixels import Pixels
from automed.models.ensemble import Model

PARITY_TOLERANCE = 1e-3
MAX_EMBEDDED_BYTES = 2_000_000_000  # of weights; a protobuf message is limited to 2 GiB in total
_MIN_EXTERNAL_TENSOR_BYTES = 1024  # shape inference cannot read shapes from external data
_OPSET_VERSION = 18
_EXPORT_OPTIONS: dict[str, Any] = {
    "input_names": [bundle.INPUT_NAME],
    "output_names": [bundle.OUTPUT_NAME],
    "opset_version": _OPSET_VERSION,
    "verbose": False,
}


class ExportError(AutomedError):
    """No exporter wrote a graph that ONNX Runtime runs correctly."""


class _WithSoftmax(nn.Module):
    def __init__(self, network: Model) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).softmax(dim=1)  # type: ignore[no-any-return]


def export_onnx(
    network: Model,
    input_shape: tuple[int, ...],
    classes: list[str],
    path: Path,
    measure_graph: Callable[[Path], float],
) -> float:
    """Write `path` with the first exporter that succeeds, and return `measure_graph(path)`.

    `measure_graph` runs the graph, and raises to reject it. The TorchScript exporter is tried
    first: it is several times faster than dynamo, but lacks operators, and may trace the batch size
    as a constant. See `write_onnx` for the other parameters.
    """
    with suppress(Exception):  # exporters and ONNX Runtime have no common exception type
        write_onnx(network, input_shape, classes, path)
        return measure_graph(path)
    try:
        write_onnx(network, input_shape, classes, path, dynamo=True)
        return measure_graph(path)
    except (ExportError, OSError):
        raise
    except Exception as error:
        cause = describe_error(error.__cause__ or error)
        raise ExportError(f"The model cannot be exported to ONNX ({cause}).") from error


def write_onnx(
    network: Model,
    input_shape: tuple[int, ...],
    classes: list[str],
    path: Path,
    *,
    dynamo: bool = False,
) -> None:
    """Write a graph from uint8 (batch, *input_shape) to probabilities (batch, classes).

    `input_shape` is (height, width, channels). The names in `classes` are stored as metadata.
    Weights above `MAX_EMBEDDED_BYTES` are written to `bundle.ONNX_DATA_FILENAME`, next to `path`.
    """
    convert = _convert_with_dynamo if dynamo else _convert_with_torchscript
    with warnings.catch_warnings(action="ignore"):
        model = convert(
            _WithSoftmax(network).eval(), torch.zeros(2, *input_shape, dtype=torch.uint8)
        )
    onnx.helper.set_model_props(model, {"classes": json.dumps(classes)})
    data_file = path.with_name(bundle.ONNX_DATA_FILENAME)
    data_file.unlink(missing_ok=True)  # onnx.save appends to it
    if not fits_in_one_file(model):
        data_file.touch()  # with the umask's permissions; onnx.save would create it as 0600
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= _MIN_EXTERNAL_TENSOR_BYTES:
                set_external_data(tensor, bundle.ONNX_DATA_FILENAME)
    onnx.save(model, path)


def fits_in_one_file(model: onnx.ModelProto) -> bool:
    """Return whether the weights of `model` are small enough to need no external data file."""
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) <= MAX_EMBEDDED_BYTES


def has_external_data(onnx_file: Path) -> bool:
    """Return whether `write_onnx` stored the weights of `onnx_file` in a separate file."""
    return onnx_file.with_name(bundle.ONNX_DATA_FILENAME).exists()


@contextmanager
def disable_logging() -> Iterator[None]:
    """Disable all loggers of the process within the context."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(previous_level)


def _convert_with_torchscript(module: nn.Module, images: Tensor) -> onnx.ModelProto:
    # The exporter enables its C++ log despite verbose=False, and prints the graph on failure.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    # Above 2 GiB, this exporter writes a file for each tensor beside the graph.
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory) / bundle.ONNX_FILENAME)
        dynamic_axes = {bundle.INPUT_NAME: {0: "batch"}, bundle.OUTPUT_NAME: {0: "batch"}}
        torch.onnx.export(
            module, (images,), path, dynamo=False, dynamic_axes=dynamic_axes, **_EXPORT_OPTIONS
        )
        return onnx.load(path)


def _convert_with_dynamo(module: nn.Module, images: Tensor) -> onnx.ModelProto:
    from onnxscript import optimizer  # slow to import

    with disable_logging(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            module,
            (images,),
            dynamo=True,
            dynamic_shapes=({0: "batch"},),
            optimize=False,
            **_EXPORT_OPTIONS,
        )
        assert program is not None
        # optimize=True also applies rewrite rules, which corrupt a graph that clamps one tensor
        # twice. ONNX Runtime does its own rewriting; int8 needs the weights folded.
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    model: onnx.ModelProto = program.model_proto
    for index, node in enumerate(model.graph.node):
        node.name = f"/{_get_module_path(node)}/{node.op_type}_{index}"
    _strip_metadata(model)
    return model


def _get_module_path(node: onnx.NodeProto) -> str:
    """Return the path as TorchScript's node names have it: `network/members.0/body/head`."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    # The enclosing modules' qualified names, outermost first, and then the FX node's name.
    modules = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    return re.sub(r"\.(?!\d)", "/", modules[-1] if modules else "") or "network"


def _strip_metadata(message: Any) -> None:
    """Remove metadata recursively. The dynamo exporter stores source paths there."""
    for field, value in message.ListFields():
        if field.name in {"metadata_props", "doc_string"}:
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _strip_metadata(child)


def check_onnx_parity(trained_model: Model, onnx_file: Path, pixels: Pixels) -> float:
    """Return the maximum absolute difference in probability between the two models.

    `trained_model` is the unfused fp32 model. `pixels` is uint8 (images, height, width, channels),
    and is run at two batch sizes. Raises `ExportError` above `PARITY_TOLERANCE`.
    """
    with torch.no_grad():
        expected = _WithSoftmax(trained_model).eval()(torch.from_numpy(pixels)).numpy()
    onnx_model = OnnxModel(onnx_file)
    actual = np.concatenate([onnx_model(pixels[:1]), onnx_model(pixels[1:])])
    max_difference = float(np.abs(actual - expected).max())
    if not max_difference <= PARITY_TOLERANCE:
        raise ExportError(
            f"The ONNX model's probabilities differ from the trained model's by "
            f"{max_difference:.2g}, which exceeds the tolerance of {PARITY_TOLERANCE}. "
            "The model was not exported."
        )
    return max_difference
