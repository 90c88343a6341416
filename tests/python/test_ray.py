"""Batching, and tenon.ray on a local Ray."""

import importlib.util
import json
import socket
import sys
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import numpy as np
import pytest

import tenon
import tenon.ray
from helpers import assert_close, read_case
from support import ROOT, as_model
from tenon._batching import Batcher

PATH, EXAMPLE, _ = read_case("bert_dynamic")
PAD = dict.fromkeys(EXAMPLE, 0)


def request(seed):
    random = np.random.default_rng(seed)
    ids = random.integers(0, 40, (1 + seed % 2, random.integers(1, 12)))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}


def malformed():
    good = request(0)
    yield good | {"input_ids": good["input_ids"] + 10**6}, "out of range"
    yield good | {"input_ids": good["input_ids"] * 0.5}, "is float64"
    yield good | {"input_ids": good["input_ids"][0]}, "but the model takes"
    yield {"input_ids": good["input_ids"]}, "is missing"
    yield "text", "a dict by name"


@pytest.fixture(scope="module")
def engine():
    return tenon.compile(PATH, device="cpu", threads=1)


@pytest.mark.parametrize("pad", [None, PAD])
def test_each_request_of_a_batch_gets_its_own_answer_or_error(engine, pad, monkeypatch):
    batcher, good, sizes = Batcher(engine, pad), [request(seed) for seed in range(24)], []
    together = batcher._run_together
    monkeypatch.setattr(batcher, "_run_together", lambda x: sizes.append(len(x)) or together(x))
    batcher.run(good)
    assert sizes == [24] if pad else 1 < max(sizes) < 24

    bad, messages = zip(*malformed(), strict=True)
    results = batcher.run([*good[:5], *bad, *good[5:]])
    for error, message in zip(results[5 : 5 + len(bad)], messages, strict=True):
        assert message in str(error)
    for inputs, outputs in zip(good, results[:5] + results[5 + len(bad) :], strict=True):
        assert_close(outputs, engine.run(inputs))


def test_inputs_with_no_batch_axis_are_never_joined():
    path, _, _ = read_case("embedding_bag_ts_sum")
    engine = tenon.compile(path, device="reference")
    names = [port.name for port in engine.inputs]
    bags = [dict(zip(names, ([seed, 2], [0, 1]), strict=False)) for seed in range(3)]
    for inputs, outputs in zip(bags, Batcher(engine).run(bags), strict=True):
        assert_close(outputs, engine.run(inputs))


def test_the_predictor_refuses_integers_that_the_model_cannot_hold(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(ObjectRef=()))
    model = as_model("g (int32[n] x) => (int32[n] y) { y = Neg(x) }")
    predictor = tenon.ray.Predictor(tenon.compile(model, device="reference"))
    assert predictor({"x": np.int64([1, 2])})["y"].tolist() == [-1, -2]
    with pytest.raises(tenon.InvalidArgument, match="column 'x' .* does not fit int32"):
        predictor({"x": np.int64([1, 2**32 + 2])})


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("cuda:0", 1), ("cpu", 0), (None, 1)])
def test_an_actor_reserves_the_gpu_that_it_uses(device, gpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(cluster_resources=lambda: {"GPU": 2}))
    assert tenon.ray._ship(PATH, {"device": device})[2] == gpus


@pytest.fixture(scope="module")
def ray():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    paths = f"{ROOT / 'python'}"
    tenon.ray.start_local(num_cpus=4, num_gpus=0, runtime_env={"env_vars": {"PYTHONPATH": paths}})
    import ray

    yield ray
    ray.shutdown()


@pytest.mark.slow
def test_two_replicas_serve_many_requests_and_outlive_a_death(ray, engine):
    from ray import serve

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    handle = serve.run(tenon.ray.deployment(engine, num_replicas=2, pad=PAD))

    def check(seeds, bad=()):
        responses = [handle.remote(request(seed)) for seed in seeds[:50]]
        failures = [(handle.remote(inputs), message) for inputs, message in bad]
        responses += [handle.remote(request(seed)) for seed in seeds[50:]]
        for seed, response in zip(seeds, responses, strict=True):
            assert_close(response.result(timeout_s=300), engine.run(request(seed)))
        for response, message in failures:
            with pytest.raises((tenon.InvalidArgument, TypeError), match=message):
                response.result(timeout_s=300)

    def post(body):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/", body.encode()) as response:
            return {name: np.float32(value) for name, value in json.load(response).items()}

    def replicas():
        actors = ray.util.list_named_actors(all_namespaces=True)
        return {x["name"]: x["namespace"] for x in actors if "SERVE_REPLICA" in x["name"]}

    try:
        check(range(1000), malformed())
        body = json.dumps({name: array.tolist() for name, array in request(3).items()})
        assert_close(post(body), engine.run(request(3)))
        for body in ("{", '{"input_ids": [[1]]}'):
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post(body)

        before = replicas()
        assert len(before) == 2
        ray.kill(ray.get_actor(*next(iter(before.items()))))
        check(range(200))
        deadline = time.monotonic() + 300
        while not replicas().keys() - before.keys():
            assert time.monotonic() < deadline, "the replica was not replaced"
            time.sleep(0.5)
    finally:
        serve.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("is_ragged", [False, True])
def test_the_predictor_gives_one_processs_results_row_for_row(ray, engine, is_ragged):
    import ray.data

    rows = [{name: x[0] for name, x in request(2 * seed).items()} for seed in range(100)]
    if not is_ragged:
        rows = [{name: np.resize(x, 6) for name, x in row.items()} for row in rows]
    dataset = ray.data.from_items([row | {"id": place} for place, row in enumerate(rows)])
    found = tenon.ray.predict(dataset, engine, batch_size=16, workers=2).take_all()
    assert sorted(row["id"] for row in found) == list(range(100))
    for row in found:
        expected = engine.run({name: x[None] for name, x in rows[row["id"]].items()})
        assert_close({name: row[name][None] for name in expected}, expected, 1e-5)
