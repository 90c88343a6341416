"""Writes demo.onnx: a one-layer transformer, with random weights, that sorts text into 4 classes.

Its input is int64 tokens[batch, length], each below 256; its output is float32 scores[batch, 4].
"""

from pathlib import Path

import numpy as np
import onnx

VOCABULARY, WIDTH, HEADS, HIDDEN, CLASSES = 256, 32, 2, 64, 4

GRAPH = """
<ir_version: 9, opset_import: ["" : 20]>
demo (int64[batch, length] tokens) => (float[batch, 4] scores) {
    embedded = Gather(embedding, tokens)

    projected = MatMul(embedded, attention_in)
    heads = Reshape(projected, split_heads)
    by_head = Transpose<perm = [0, 2, 1, 3]>(heads)
    queries, keys, values = Split<axis = 1, num_outputs = 3>(by_head)
    keys_transposed = Transpose<perm = [0, 1, 3, 2]>(keys)
    products = MatMul(queries, keys_transposed)
    scaled = Mul(products, scale)
    weights = Softmax(scaled)
    attended = MatMul(weights, values)
    by_token = Transpose<perm = [0, 2, 1, 3]>(attended)
    joined = Reshape(by_token, join_heads)
    mixed = MatMul(joined, attention_out)
    residual = Add(embedded, mixed)
    normal = LayerNormalization(residual, gain, shift)

    expanded = MatMul(normal, expand)
    activated = Gelu(expanded)
    contracted = MatMul(activated, contract)
    encoded = Add(normal, contracted)

    pooled = ReduceMean<keepdims = 0>(encoded, token_axis)
    logits = MatMul(pooled, classifier)
    scores = Softmax(logits)
}
"""


def main() -> None:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    constants = {
        "embedding": random.standard_normal((VOCABULARY, WIDTH), np.float32),
        "attention_in": matrix(WIDTH, 3 * WIDTH),
        "attention_out": matrix(WIDTH, WIDTH),
        "expand": matrix(WIDTH, HIDDEN),
        "contract": matrix(HIDDEN, WIDTH),
        "classifier": matrix(WIDTH, CLASSES),
        "gain": np.ones(WIDTH, np.float32),
        "shift": np.zeros(WIDTH, np.float32),
        "scale": np.array((WIDTH // HEADS) ** -0.5, np.float32),
        "split_heads": np.array([0, 0, 3 * HEADS, WIDTH // HEADS]),
        "join_heads": np.array([0, 0, WIDTH]),
        "token_axis": np.array([1]),
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("demo.onnx"))


if __name__ == "__main__":
    main()
