"""Runs separate requests together, and gives each its own outputs or its own error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import as_input
from ._context import Expected, in_order
from ._engine import Engine
from ._errors import Error, InvalidArgument
from ._libraries import host_array

Outputs = dict[str, Any]


@dataclass
class _Request:
    place: int
    arrays: list[np.ndarray]
    expected: list[Expected]  # its outputs, were it run alone


def _stack(arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    widest = np.max([array.shape[1:] for array in arrays], axis=0)
    batch, row = np.full((sum(map(len, arrays)), *widest), fill, arrays[0].dtype), 0
    for array in arrays:
        batch[(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
        row += len(array)
    return batch


class Batcher:
    """For one thread at a time. The first axis of every input and output is the batch.

    Inputs named in `pad` are filled out with its values to the longest of a batch, and outputs are
    cut back. Requests that differ in any other dimension go in separate batches.
    """

    def __init__(self, engine: Engine, pad: Mapping[str, Any] | None = None) -> None:
        self.engine, self._context = engine, engine.context()
        self._pad = dict(pad or {})
        in_order(engine._handle, self._pad)
        # Such inputs as an embedding bag's indices and offsets have no axis in common.
        firsts = {port.shape[0] if port.shape else 0 for port in engine.inputs}
        is_shared = len(firsts) == 1 and (len(engine.inputs) == 1 or None not in firsts)
        self._can_batch = is_shared and not isinstance(firsts.pop(), int)
        self._can_batch &= all(port.kind == "tensor" for port in engine.inputs)

    def _read(self, place: int, inputs: Any) -> _Request:
        arrays = []
        for port, value in zip(
            self.engine.inputs, in_order(self.engine._handle, inputs), strict=True
        ):
            if value is None:
                raise InvalidArgument(f"input '{port.name}' is missing")
            array = host_array(value, port.name, port.dtype)
            arrays.append(as_input(array, port.name, port.dtype))
        return _Request(place, arrays, self._context._foresee(arrays))

    def _group_of(self, request: _Request) -> Any:
        rows = {len(array) for array in request.arrays}
        rows |= {wanted[1][0] if wanted and wanted[1] else -1 for wanted in request.expected}
        if len(rows) > 1:
            return request.place
        pairs = zip(self.engine.inputs, request.arrays, strict=True)
        return tuple(array.shape[1:] for port, array in pairs if port.name not in self._pad)

    def _run_together(self, requests: Sequence[_Request]) -> list[Outputs]:
        batch = [
            _stack([request.arrays[index] for request in requests], self._pad.get(port.name))
            for index, port in enumerate(self.engine.inputs)
        ]
        outputs = self._context.run(batch)
        if any(len(array) != len(batch[0]) for array in outputs.values()):
            raise InvalidArgument("an output has no row for each row of the inputs")
        results, row = [], 0
        for request in requests:
            rows, result = slice(row, row + len(request.arrays[0])), {}
            for port, wanted in zip(self.engine.outputs, request.expected, strict=True):
                assert wanted
                result[port.name] = outputs[port.name][(rows, *map(slice, wanted[1][1:]))].copy()
            results.append(result)
            row = rows.stop
        return results

    def _run_group(self, requests: Sequence[_Request]) -> Sequence[Outputs | Exception]:
        """Halves a batch that fails, until the requests that are at fault stand alone."""
        try:
            if len(requests) == 1:
                return [self._context.run(requests[0].arrays)]
            return self._run_together(requests)
        except Error as error:
            if len(requests) == 1:
                return [error]
        half = len(requests) // 2
        return [*self._run_group(requests[:half]), *self._run_group(requests[half:])]

    def run(self, requests: Sequence[Any]) -> list[Outputs | Exception]:
        results: dict[int, Outputs | Exception] = {}
        groups: dict[Any, list[_Request]] = {}
        for place, inputs in enumerate(requests):
            try:
                if self._can_batch:
                    request = self._read(place, inputs)
                    groups.setdefault(self._group_of(request), []).append(request)
                else:
                    results[place] = self._context.run(inputs)
            except Exception as error:  # whatever a request holds, it fails alone
                results[place] = error
        for group in groups.values():
            places = (request.place for request in group)
            results.update(zip(places, self._run_group(group), strict=True))
        return [results[place] for place in range(len(requests))]
