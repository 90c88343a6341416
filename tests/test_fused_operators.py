"""Attention as an operator, and the fused operators of ONNX Runtime and TensorRT."""

import numpy as np
import pytest

from support.nodes import check_nodes, given, node_model, on_a_gpu_and, refusal

B, S, PAST, H, D = 2, 5, 3, 4, 16
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


def ms(name, inputs, outputs=1, **attributes):
    return f"com.microsoft/{name}", inputs, outputs, attributes


def lengths(*values):
    return np.array(values, np.int32)


@on_a_gpu_and("reference")
def test_fused_layers(device):
    x, row = normal(B, S, D), normal(D)
    skip = {"x": x, "skip": normal(1, S, D), "gain": normal(D)}
    with_sum = ["y", "", "", "sum"]
    embedding = {"ids": RNG.integers(0, 9, (B, S), np.int32), "kinds": np.eye(B, S, dtype=np.int32)}
    embedding |= {"words": normal(9, D), "places": normal(8, D), "segments": normal(2, D)}
    embedding |= {"gain": normal(D), "shift": row, "mask": np.tri(B, S, 2, np.int32)}
    cases = {
        "gelu": ms("Gelu", {"x": x}),
        "fast": ms("FastGelu", {"x": x, "bias": row}),
        "bias": ms("BiasGelu", {"x": x, "bias": row}),
        "quick": ms("QuickGelu", {"x": x}, alpha=1.5),
        "skip": ms("SkipLayerNormalization", skip | {"shift": row, "bias": normal(D)}, with_sum),
        "skip_rms": ms(
            "SkipSimplifiedLayerNormalization", skip | {"bias": row}, with_sum, epsilon=0.1
        ),
        "rms": ("SimplifiedLayerNormalization", {"x": x, "gain": row}, 1, {"epsilon": 0.1}),
        "embedding": ms("EmbedLayerNormalization", embedding, 3, fixed=list(embedding)[2:7]),
    }
    check_nodes(device, cases)


def projecting_cases():
    x = {"x": normal(B, S, 8), "weights": normal(8, 3 * H * D) / 3, "bias": normal(3 * H * D)}
    flags = np.tri(B, PAST + S, 5, np.int32)
    cached = x | {"mask": flags, "past": normal(2, B, H, PAST, D)}
    uneven = [H * D + H, H * D + H, H * D - 2 * H]
    return {
        "ends": ms("Attention", x | {"mask": lengths(3, 5)}, num_heads=H, qkv_hidden_sizes=uneven),
        "starts": ms("Attention", x | {"mask": lengths(4, 5, 1, 2)}, num_heads=H, scale=0.1),
        "cached": ms("Attention", cached, 2, num_heads=H, unidirectional=1),
    }


def multi_head_cases():
    x = {"q": normal(B, S, H * D), "k": normal(B, S, H * D), "v": normal(B, S, H * D)}
    extra = {
        "bias": normal(3 * H * D),
        "mask": np.tri(B, S, 2, np.int32),
        "add": normal(1, H, S, S),
    }
    past = dict.fromkeys(["bias", "mask", "add"])
    past |= {"keys": normal(B, H, PAST, D), "values": normal(B, H, PAST, D)}
    cross = {"q": x["q"], "k": normal(B, H, 7, D), "v": normal(B, H, 7, D)}
    return {
        "masked": ms("MultiHeadAttention", x | extra, num_heads=H),
        "past": ms("MultiHeadAttention", x | past, 3, num_heads=H, unidirectional=1),
        "cross": ms("MultiHeadAttention", cross, num_heads=H),
    }


def grouped(fresh, capacity, ends, packed=False, more=None, **attributes):
    """`ends` are the samples' lengths after the step."""
    x = {"q": normal(B, fresh, H * D), "k": normal(B, fresh, 2 * D), "v": normal(B, fresh, 2 * D)}
    if packed:
        x = {"q": np.concatenate(list(x.values()), axis=2), "k": None, "v": None}
    x |= {"keys": normal(B, 2, capacity, D), "values": normal(B, 2, capacity, D)}
    x |= {"last": lengths(*ends) - 1, "total": np.array(max(ends), np.int32)}
    return ms("GroupQueryAttention", x | (more or {}), 3, num_heads=H, kv_num_heads=2, **attributes)


def grouped_cases():
    tables = {"cos": normal(12, D // 2), "sin": normal(12, D // 2)}
    sink = dict.fromkeys(["cos", "sin", "positions"])
    sink |= {"bias": normal(1, H, 1, 7), "sink": normal(H)}
    return {
        "prompt": grouped(S, 0, [S, S], more=tables, do_rotary=1, local_window_size=2),
        "step": grouped(1, 6, [7, 4], True, tables, do_rotary=1, rotary_interleaved=1),
        "roomy_cache": grouped(1, 10, [3, 6], softcap=2.0),
        "sink": grouped(1, 6, [7, 7], more=sink),
    }


def rotary_cases():
    tables = {"cos": normal(12, 4), "sin": normal(12, 4)}
    flat = {"x": normal(B, S, H * 8), "start": np.array([3])}
    heads = {"x": normal(B, H, S, D), "positions": RNG.integers(0, 12, (B, S))}
    partial = {"rotary_embedding_dim": 8, "num_heads": H, "interleaved": 1}
    return {
        "offset": ms("RotaryEmbedding", flat | tables),
        "partial": ms("RotaryEmbedding", heads | tables, **partial),
    }


@pytest.mark.parametrize("cases", [projecting_cases, multi_head_cases, grouped_cases, rotary_cases])
@on_a_gpu_and("reference")
def test_fused_attention(device, cases):
    check_nodes(device, cases())


def test_a_decoder_s_step_turns_and_stores_its_heads_in_one_launch(cuda):
    operator, inputs, outputs, attributes = grouped_cases()["step"]
    inputs = {
        k: v.astype("e") if v is not None and v.dtype == "f" else v for k, v in inputs.items()
    }
    model = node_model(operator, inputs, outputs, fixed=list(inputs), **attributes)
    del inputs["total"]
    model.graph.input.remove(next(port for port in model.graph.input if port.name == "total"))
    constants, env = {"total": np.array(7, np.int32)}, {"TENON_CUDA_TUNE": "0"}
    cuda.check(model, given(inputs), constants=constants, env=env, atol=5e-3)
    assert "bundle of 3" in cuda.inspect(model, constants=constants, env=env)


def test_rotary_tables_must_cover_the_whole_length(reference):
    short = {"cos": normal(6, D // 2), "sin": normal(6, D // 2)}
    operator, inputs, outputs, attributes = grouped(1, 6, [7, 4], more=short, do_rotary=1)
    assert "cos_cache has 6 rows" in refusal(reference, operator, inputs, outputs, **attributes)
    inputs["total"] = np.array(5, np.int32)
    inputs |= {name: normal(B, 2, 9, D) for name in ("keys", "values")}
    assert "index 6 is out of range" in refusal(reference, operator, inputs, outputs, **attributes)


def test_packed_queries_keys_and_values(reference):
    packed = normal(B, S, H, 3, D)
    apart = {name: packed[:, :, :, i].reshape(B, S, H * D) for i, name in enumerate("qkv")}

    def run(inputs):
        return reference.run(node_model(*ms("MultiHeadAttention", inputs)[:3], num_heads=H), inputs)

    for inputs in [{"q": packed}, {"q": apart["q"], "k": packed[:, :, :, 1:]}]:
        np.testing.assert_allclose(run(inputs)["y0"], run(apart)["y0"], atol=1e-6)


def test_a_feature_that_is_lacking_is_named(reference):
    operator, inputs, outputs, attributes = projecting_cases()["cached"]
    attributes["past_present_share_buffer"] = 1
    assert "with a shared cache" in refusal(reference, operator, inputs, outputs, **attributes)


def standard_attention():
    x = {"q": normal(B, H, S, D), "k": normal(B, 2, S, D), "v": normal(B, 2, S, D)}
    x |= {"mask": RNG.random((B, 1, S, PAST + S)) < 0.7}
    x["mask"][0, 0, 1] = False
    x |= {"keys": normal(B, 2, PAST, D), "values": normal(B, 2, PAST, D)}
    return "Attention", x, 3, {"is_causal": 1, "softcap": 3.0}


@pytest.mark.parametrize(
    "case", [standard_attention(), grouped(S, 0, [S, S])], ids=["onnx", "grouped"]
)
@pytest.mark.parametrize(
    "device, dtype",
    [("cpu", "f"), pytest.param("cuda", "e", marks=pytest.mark.gpu)],
    indirect=["device"],
)
def test_attention_becomes_the_primitive(device, dtype, case):
    operator, inputs, outputs, attributes = case
    inputs = {k: v.astype(dtype) if v.dtype == "f" else v for k, v in given(inputs).items()}
    model = node_model(operator, inputs, outputs, fixed=inputs, **attributes)
    plan = device.inspect(model)
    assert " attention " in plan and " matmul " not in plan
    oracle = "reference" if operator == "Attention" else "onnxruntime"
    tolerance = 1e-2 if dtype == "e" else None
    device.check(model, inputs, oracle=oracle, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("flags", [[], ["--no-optimize"]], ids=["optimized", "plain"])
def test_a_masked_row_is_zero_and_a_nan_is_passed_on(device, flags):
    inputs = {name: normal(1, H, S, D) for name in "qkv"} | {"mask": np.ones((S, S), bool)}
    inputs["q"][0, 0, 0, 0] = np.nan
    inputs["mask"][1] = False
    y = device.run(node_model("Attention", inputs, fixed=inputs), inputs, flags=flags)["y0"]
    assert np.isnan(y[0, 0, 0]).all() and np.isnan(y).sum() == D
    assert (y[0, :, 1] == 0).all() and (y == 0).sum() == H * D


# ---- EfficientNMS ----


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def efficient_nms(corners, scores, most, threshold, agnostic=False, background=-1):
    """`corners` are [batch, boxes, classes, 4]."""
    batch, _, classes = scores.shape
    outputs = [np.zeros((batch, 1), np.int32), np.zeros((batch, most, 4), "f")]
    outputs += [np.zeros((batch, most), "f"), np.zeros((batch, most), np.int32)]
    for b in range(batch):
        kept = []
        for position in np.argsort(-scores[b].ravel(), kind="stable"):
            n, c = divmod(position, classes)
            rivals = [box for box, _, other in kept if agnostic or other == c]
            eligible = scores[b, n, c] >= threshold and c != background and len(kept) < most
            if eligible and all(overlap(corners[b, n, c], box) < 0.4 for box in rivals):
                kept.append((corners[b, n, c], scores[b, n, c], c))
        outputs[0][b] = len(kept)
        for slot, detection in enumerate(kept):
            for output, part in zip(outputs[1:], detection, strict=True):
                output[b, slot] = part
    return outputs


def check_nms(device, inputs, expected, operator="TRT/EfficientNMS_TRT", **attributes):
    model = node_model(operator, inputs, 4, versions={"TRT": 1}, iou_threshold=0.4, **attributes)
    device.check(model, inputs, expected=[expected])


@on_a_gpu_and("cpu")
def test_efficient_nms_by_class(device):
    low = RNG.random((2, 30, 1, 2), "f")
    corners, scores = np.concatenate([low, low + 0.5], -1), RNG.random((2, 30, 3), "f")
    scores[1] *= 0.65
    expected = efficient_nms(corners.repeat(3, 2), scores, 9, 0.6, background=1)
    assert expected[0][0] == 9 and 0 < expected[0][1] < 9
    inputs = {"boxes": corners[:, :, 0], "scores": scores}
    check_nms(device, inputs, expected, max_output_boxes=9, score_threshold=0.6, background_class=1)


@on_a_gpu_and("reference")
def test_efficient_nms_decodes_anchors(device):
    offsets, logits = normal(2, 6, 2, 4) / 4, normal(2, 6, 2)
    anchors = RNG.random((1, 6, 1, 4), "f") + np.float32(0.5)
    centres = offsets[..., :2] * anchors[..., 2:] + anchors[..., :2]
    halves = np.exp(offsets[..., 2:]) * anchors[..., 2:] / 2
    corners = np.concatenate([centres - halves, centres + halves], -1)
    expected = efficient_nms(corners, 1 / (1 + np.exp(-logits)), 20, 0.3, agnostic=True)
    inputs = {"boxes": offsets, "scores": logits, "anchors": anchors[:, :, 0]}
    attributes = {"box_coding": 1, "score_activation": 1, "class_agnostic": 1}
    attributes |= {"max_output_boxes": 20, "score_threshold": 0.3}
    check_nms(device, inputs, expected, "EfficientNMS_TRT", **attributes)
