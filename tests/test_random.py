"""The random operators, by type, shape and distribution. Bounds are about six standard errors."""

import numpy as np

MODEL = """g (double[200, 100] like, float[20000] chance, float[2, 3] logits)
    => (float16[20000] uniform, double[200, 100] normal, bool[20000] coin, int64[2, 10000] class) {
    uniform = RandomUniform<shape = [20000], dtype = 10, seed = 1.0>()
    normal = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 2.0>(like)
    coin = Bernoulli<dtype = 9, seed = 3.0>(chance)
    class = Multinomial<sample_size = 10000, dtype = 7, seed = 4.0>(logits)
}"""
INPUTS = {
    "like": np.zeros((200, 100)),
    "chance": np.repeat(np.array([0, 1, 0.2, 0.2], np.float32), 5000),
    "logits": np.array([[100, 100 + np.log(3), -np.inf], [-np.inf, 0, 0]], np.float32),
}


def test_distributions(device):
    outputs = device.run(MODEL, INPUTS)
    uniform, normal, coin, classes = (outputs[k] for k in ("uniform", "normal", "coin", "class"))
    assert [x.dtype.name for x in outputs.values()] == ["float16", "float64", "bool", "int64"]
    assert uniform.min() >= 0
    assert uniform.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 4, (0, 1))[0], 5000, atol=370)
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.045
    assert normal.shape == (200, 100)
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.085)
    np.testing.assert_allclose((abs(normal - 3) < 2).mean(), 0.6827, atol=0.02)
    assert not coin[:5000].any()
    assert coin[5000:10000].all()
    np.testing.assert_allclose(coin[10000:].mean(), 0.2, atol=0.024)
    shares = np.array([np.bincount(row, minlength=3) / row.size for row in classes])
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], rtol=0.1)


def test_a_seed_gives_the_same_numbers_on_every_device(device, reference):
    model = "g () => (float[300] y) { y = RandomUniform<shape = [300], seed = 5.0>() }"
    np.testing.assert_array_equal(device.run(model)["y"], reference.run(model)["y"])


def test_without_a_seed_every_node_and_run_differs(device):
    model = """g () => (float[50] a, float[50] b) {
        a = RandomNormal<shape = [50]>()
        b = RandomNormal<shape = [50]>()
    }"""
    first, second = device.run(model), device.run(model)
    assert len({x.tobytes() for x in [*first.values(), *second.values()]}) == 4
