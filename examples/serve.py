"""Serves a model on a local Ray, on loopback: python examples/serve.py [MODEL]

Then, for the default model: curl -d '{"tokens": [[104, 105]]}' http://127.0.0.1:8000/
"""

import argparse
from pathlib import Path

import tenon.ray


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=Path(__file__).with_name("demo.onnx"))
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--replicas", type=int, default=1)
    given = parser.parse_args()

    tenon.ray.start_local()
    from ray import serve

    serve.start(http_options={"host": "127.0.0.1", "port": given.port})
    serve.run(tenon.ray.deployment(given.model, num_replicas=given.replicas), blocking=True)


if __name__ == "__main__":
    main()
