"""The plugin that gives `polygraphy run` its --tenon runner."""

import argparse
import contextlib
import fnmatch
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from polygraphy import constants, util
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import (
    ComparatorCompareArgs,
    ModelArgs,
    OnnxLoadArgs,
    RunnerSelectArgs,
    TrtConfigArgs,
)
from polygraphy.tools.args import util as args_util
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

from ._engine import Engine, compile, is_engine, load
from ._errors import Error
from ._network import is_path

__all__ = ["TenonRunner"]


def _node_outputs(model: Any) -> list[str]:
    """The tensors that Polygraphy's "mark all" means."""
    import onnx

    if is_path(model):
        model = onnx.load(model, "protobuf", load_external_data=False)
    nodes = (node for node in model.graph.node if node.op_type != "Constant")
    return [name for node in nodes for name in node.output if name]


class TenonRunner(BaseRunner):
    """Runs a model or an engine, or a function that gives one. Keywords go to tenon.compile.

    `outputs` are names or patterns, or MARK_ALL. They are tapped, so the plan does not change.
    """

    def __init__(
        self,
        model: Any,
        outputs: Sequence[str] | str | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name=name, prefix="tenon-runner")
        self._model, self._options = model, options
        self._patterns = ["*"] if outputs == constants.MARK_ALL else outputs

    def activate_impl(self) -> None:
        model, _ = util.invoke_if_callable(self._model)
        self._taps = self._patterns
        try:
            if isinstance(model, Engine):
                self.engine = model
            elif is_engine(model):
                self.engine = load(model, device=self._options.get("device"))
            else:
                self.engine = compile(model, **self._options)
                if self._patterns:
                    names = _node_outputs(model)
                    self._taps = [
                        x for p in self._patterns for x in fnmatch.filter(names, p) or [p]
                    ]
        except Error as error:
            G_LOGGER.critical(f"{self.name:35} | {error}")

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for port in self.engine.inputs:
            shape = port.shape and [-1 if size is None else size for size in port.shape]
            metadata.add(port.name, dtype=port.dtype, shape=shape)
        return metadata

    def infer_impl(self, feed_dict: dict[str, Any]) -> "OrderedDict[str, Any]":
        start = time.perf_counter()
        try:
            if self._taps:
                taps = self.engine.tap(feed_dict, self._taps)
                outputs = {name: tap.value for name, tap in taps.items()}
            else:
                outputs = self.engine.run(feed_dict)
        except Error as error:
            G_LOGGER.critical(f"{self.name:35} | {error}")
        self.inference_time = time.perf_counter() - start
        return OrderedDict(outputs)

    def deactivate_impl(self) -> None:
        del self.engine, self._taps


class TenonRunnerArgs(BaseRunnerArgs):
    """
    Tenon Inference: running inference with Tenon. It follows --fp16, --bf16 and --tf32.

    Depends on:

        - ComparatorCompareArgs
        - ModelArgs
        - OnnxLoadArgs
        - RunnerSelectArgs
        - TrtConfigArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "Tenon", "tenon"

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--tenon-outputs",
            nargs="+",
            help="Name(s) or pattern(s) of the tensors to compare, or `mark all`. "
            "They are read from the plan that runs without them.",
        )
        self.group.add_argument(
            "--tenon-device", help="cuda, cuda:N, cpu or reference. Defaults to the best present."
        )
        # Older scripts pass this, and later versions of Polygraphy have dropped it.
        with contextlib.suppress(argparse.ArgumentError):
            self.group.add_argument("--workspace", help="Accepted, and of no effect on Tenon.")

    def parse_impl(self, args: argparse.Namespace) -> None:
        """
        Parses command-line arguments and populates the following attributes:

        Attributes:
            outputs (List[str]): Names or patterns of the tensors to return.
            device (str): The device to run on.
        """
        outputs = args_util.get(args, "tenon_outputs")
        self.outputs = ["*"] if outputs == ["mark", "all"] else outputs
        self.device = args_util.get(args, "tenon_device")
        # Later versions take --warm-up only with --sequential-runners, which older scripts lack.
        chosen = self.arg_groups[RunnerSelectArgs].runners.keys()
        if "tenon" in chosen and args_util.get(args, "warm_up") is not None:
            self.arg_groups[ComparatorCompareArgs].streaming = False

    def add_to_script_impl(self, script: Any) -> None:
        model, loader = self.arg_groups[ModelArgs], self.arg_groups[OnnxLoadArgs]
        source = model.path
        if not is_engine(source) and loader.must_use_onnx_loader(disable_custom_outputs=True):
            source = loader.add_to_script(script, disable_custom_outputs=True)
        config = self.arg_groups[TrtConfigArgs]
        precision = next((x for x in ("fp16", "bf16", "tf32") if getattr(config, x, None)), None)
        script.add_import(imports=["TenonRunner"], frm=__name__)
        options = {"outputs": self.outputs, "device": self.device, "precision": precision}
        script.add_runner(make_invocable("TenonRunner", source, **options))


def export_argument_groups() -> list[BaseRunnerArgs]:
    return [TenonRunnerArgs()]
