"""Export the workloads, check Tenon's outputs, and time Tenon beside its peers in one run.

First everything is prepared side by side: exports with dynamic axes, float32 references, the
peers' compiles, and Tenon's builds and checks. Then each is timed alone. A step that fails or
times out costs only the rows that need it.

On a GPU the peer is torch.compile, with freezing on, replayed as a CUDA graph (PyTorch eager for
the single operators); on a CPU it is ONNX Runtime with as many threads as Tenon. The error is
relative L2 against PyTorch's float32. It may be twice PyTorch's own at the same lower precision,
or 1e-4 in float32; integers must be exact.

Exit status: 0 every row is right; 1 a row is wrong or a step failed; 2 bad usage.
"""

import argparse
import asyncio
import fnmatch
import json
import os
import platform
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

import common
from processes import Message, Process, StepError, worker_command
from workloads import FLOAT32_WORKLOADS, WORKLOADS

EXPORTERS = ["ts", "dynamo"]
PEERS = ["compile", "max-autotune", "eager", "onnxruntime"]
HEADS = [
    "workload", "exporter", "precision", "Tenon, ms", "peer, ms", "peer", "speed-up", "launches",
    "error", "PyTorch's error", "build, s", "result",
]  # fmt: skip


@dataclass
class Row:
    """One workload from one exporter."""

    workload: str
    exporter: str
    precision: str
    build_s: float | None = None
    error: float | None = None
    pytorch_error: float | None = None
    tenon: Message = field(default_factory=dict)  # what `tenon bench --json` wrote
    peers: dict[str, Message] = field(default_factory=dict)
    failures: list[dict[str, str]] = field(default_factory=list)

    def best_peer(self) -> str | None:
        return min(self.peers, key=lambda name: self.peers[name]["median_ms"], default=None)

    def speed_up(self) -> float | None:
        peer = self.best_peer()
        if peer is None or not self.tenon.get("median_ms"):
            return None
        return float(self.peers[peer]["median_ms"] / self.tenon["median_ms"])

    def result(self) -> str:
        if self.error is not None and self.error > common.error_bound(self.pytorch_error):
            return "WRONG"
        return "FAILED" if self.failures or self.error is None else "ok"

    def cells(self) -> list[str]:
        def show(value: float | None, form: str) -> str:
            return "-" if value is None else form.format(value)

        peer = self.best_peer()
        return [
            self.workload, self.exporter, self.precision,
            show(self.tenon.get("median_ms"), "{:.3f}"),
            show(self.peers[peer]["median_ms"] if peer else None, "{:.3f}"), peer or "-",
            show(self.speed_up(), "{:.2f}x"), show(self.tenon.get("launches"), "{}"),
            show(self.error, "{:.2e}"), show(self.pytorch_error, "{:.2e}"),
            show(self.build_s, "{:.1f}"), self.result(),
        ]  # fmt: skip


class Benchmark:
    def __init__(self, options: argparse.Namespace, work: Path, scratch: Path) -> None:
        self.options = options
        self.work = work  # what a later run may reuse
        self.scratch = scratch  # what depends on this build of Tenon
        self.started = time.monotonic()
        self.deadline = self.started + options.prepare_timeout
        self.slots = asyncio.Semaphore(options.jobs)
        self.build_slots = asyncio.Semaphore(1 if options.serial_builds else options.jobs)
        self.processes: list[Process] = []
        self.waiting: dict[tuple[str, str], Process] = {}  # peers ready to be timed
        self.checked: list[Row] = []  # rows whose engine ran
        self.machine = "unknown"
        self.rows = [
            Row(name, exporter, "fp32" if name in FLOAT32_WORKLOADS else options.precision)
            for name in options.workloads
            for exporter in options.exporters
        ]
        (work / "logs").mkdir(exist_ok=True)
        for name in options.workloads:
            (work / name).mkdir(exist_ok=True)

    def note(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:5.1f} s] {text}", flush=True)

    def time_to_prepare(self) -> float:
        return float(self.deadline - time.monotonic())

    def rows_of(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.workload == name]

    def model(self, row: Row) -> Path:
        return self.work / f"{row.workload.split('_')[0]}.{row.exporter}" / "model.onnx"

    def peers_of(self, name: str) -> list[str]:
        if self.options.peers is not None:
            chosen: list[str] = self.options.peers
        else:
            chosen = ["compile" if self.options.device == "cuda" else "onnxruntime"]
        if name in FLOAT32_WORKLOADS:  # one operator each, and a graph cannot capture a count
            chosen = [peer if peer == "onnxruntime" else "eager" for peer in chosen]
        return list(dict.fromkeys(chosen))

    @contextmanager
    def charged_to(self, rows: Sequence[Row]) -> Iterator[None]:
        """Report any failure inside against these rows, and go on."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, StepError)
            message = str(error) if known else f"{rows[0].workload}: {error!r}"
            self.note(message)
            for row in rows:
                row.failures.append({"message": message, "log": getattr(error, "log", "")})

    async def start(self, step: str, command: Sequence[str], worker: bool = False) -> Process:
        log = self.work / "logs" / (step.replace(" ", ".") + ".log")
        self.processes.append(await Process.start(step, log, command, worker))
        return self.processes[-1]

    async def start_worker(self, step: str, **request: object) -> Process:
        return await self.start(step, worker_command(**request), worker=True)

    # Preparing, side by side

    async def export(self, rows: Sequence[Row]) -> None:
        model = self.model(rows[0])
        if model.exists():
            return
        with self.charged_to(rows):
            async with self.slots:
                step = f"export {model.parent.name}"
                worker = await self.start_worker(
                    step, job="export", name=rows[0].workload, exporter=rows[0].exporter,
                    folder=model.parent,
                )  # fmt: skip
                await worker.hear(self.time_to_prepare())
                await worker.stop()
                self.note(f"{step} done")

    async def prepare_pytorch(
        self, name: str, peer: str | None, answered: asyncio.Future[bool] | None
    ) -> None:
        """Get a peer ready. Given `answered`, make the reference first, and say so there."""
        rows = self.rows_of(name)
        device = "cuda" if self.options.device == "cuda" else "cpu"
        record = self.work / name / f"reference.{device}.{rows[0].precision}.json"
        reference = answered is not None and not record.exists()

        def publish() -> None:
            if answered is not None and not answered.done():
                for row in rows if record.exists() else []:
                    row.pytorch_error = json.loads(record.read_text())["pytorch_error"]
                answered.set_result(record.exists())

        if not reference:
            publish()
            if peer is None:
                return
        with self.charged_to(rows):
            async with self.slots:
                worker = await self.start_worker(
                    f"{peer or 'reference'} {name}", job="pytorch", name=name,
                    folder=self.work / name, device=device, precision=rows[0].precision,
                    threads=self.options.threads, reference=reference, peer=peer,
                )  # fmt: skip
                if reference:
                    record.write_text(json.dumps(await worker.hear(self.time_to_prepare())))
                    publish()
                if peer is None:
                    await worker.stop()
                else:
                    await worker.hear(self.time_to_prepare())
                    self.waiting[name, peer] = worker
                self.note(f"{worker.step} ready")
        publish()

    def compile_flags(self, row: Row) -> list[str]:
        flags = []
        if row.precision != "fp32":
            flags += ["--precision", row.precision]
        if not self.options.dynamic:
            with np.load(self.work / row.workload / "inputs.npz") as inputs:
                for name, array in inputs.items():
                    flags += ["--shape", f"{name}:{'x'.join(map(str, array.shape))}"]
        return flags + shlex.split(self.options.build_flags)

    def file(self, row: Row, suffix: str) -> Path:
        return self.scratch / f"{row.workload}.{row.exporter}.{suffix}"

    async def tenon(self, verb: str, row: Row, flags: Sequence[str], timeout: float) -> Process:
        """Run one `tenon` command to its end, on the row's engine once there is one."""
        if verb == "build" or self.options.no_engine:
            arguments = [str(self.model(row)), *self.compile_flags(row)]
        else:
            arguments = [str(self.file(row, "tenon"))]
        if verb != "build":
            arguments += ["--inputs", str(self.work / row.workload / "inputs.npz")]
        arguments += ["--device", self.options.device]
        if self.options.device == "cpu":
            arguments += ["--threads", str(self.options.threads)]
        command = [self.options.tenon, verb, *arguments, *flags]
        process = await self.start(f"{verb} {row.workload} {row.exporter}", command)
        await process.finish(timeout)
        return process

    async def build_and_check(
        self, row: Row, exported: asyncio.Future[None], answered: asyncio.Future[bool]
    ) -> None:
        await exported
        if not await answered or not self.model(row).exists():
            return
        with self.charged_to([row]):
            outputs = self.file(row, "npz")
            async with self.build_slots:
                if not self.options.no_engine:
                    start = time.monotonic()
                    flags = ["-o", str(self.file(row, "tenon"))]
                    await self.tenon("build", row, flags, self.time_to_prepare())
                    row.build_s = time.monotonic() - start
                limit = self.time_to_prepare() if self.options.no_engine else self.options.timeout
                await self.tenon("run", row, ["--outputs", str(outputs)], limit)
            expected = common.load_output(self.work / row.workload / "expected.npz")
            row.error = common.relative_error(common.load_output(outputs), expected)
            self.checked.append(row)
            self.note(f"check {row.workload} {row.exporter}: error {row.error:.2e}")

    async def prepare(self) -> None:
        # Exports take their slots first: the builds wait for them.
        exports = {
            model: asyncio.ensure_future(
                self.export([row for row in self.rows if self.model(row) == model])
            )
            for model in dict.fromkeys(map(self.model, self.rows))
        }
        steps, builds = [], []
        for name in self.options.workloads:
            answered: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
            peers = [peer for peer in self.peers_of(name) if peer != "onnxruntime"]
            steps.append(self.prepare_pytorch(name, peers[0] if peers else None, answered))
            steps += [self.prepare_pytorch(name, peer, None) for peer in peers[1:]]
            for row in self.rows_of(name):
                builds.append(self.build_and_check(row, exports[self.model(row)], answered))
        if self.options.serial_builds:
            await asyncio.gather(*exports.values(), *steps)
            steps, self.deadline = [], time.monotonic() + self.options.prepare_timeout
        await asyncio.gather(*steps, *builds)

    # Timing, one at a time

    async def time_tenon(self, row: Row) -> None:
        figures = self.file(row, "json")
        flags = ["--json", str(figures), *shlex.split(self.options.bench_flags)]
        start = time.monotonic()
        if self.options.profile:
            with self.charged_to([row]):
                process = await self.tenon(
                    "bench", row, [*flags, "--profile"], self.options.timeout
                )
                with self.options.profile.open("a") as listings:
                    listing = process.log.read_text(errors="replace")
                    print(f"== {row.workload} {row.exporter}\n{listing}", file=listings)
        if not figures.exists():  # a crash in profiling need not cost the timing
            if time.monotonic() - start >= self.options.timeout:
                return  # but a hang is not waited for twice
            await self.tenon("bench", row, flags, self.options.timeout)
        row.tenon = json.loads(figures.read_text())

    async def time_onnxruntime(self, row: Row) -> None:
        worker = await self.start_worker(
            f"onnxruntime {row.workload} {row.exporter}", job="onnxruntime", model=self.model(row),
            folder=self.work / row.workload, threads=self.options.threads,
        )  # fmt: skip
        row.peers["onnxruntime"] = await worker.hear(self.options.timeout)
        await worker.stop()

    async def time_workload(self, name: str) -> None:
        rows = self.rows_of(name)
        for peer in self.peers_of(name):
            if worker := self.waiting.get((name, peer)):
                with self.charged_to(rows):
                    worker.release()
                    figures = await worker.hear(self.options.timeout)
                    for row in rows:
                        row.peers[peer] = figures
                await worker.stop()
        for row in rows:
            if row in self.checked:
                with self.charged_to([row]):
                    await self.time_tenon(row)
            if "onnxruntime" in self.peers_of(name) and self.model(row).exists():
                with self.charged_to([row]):
                    await self.time_onnxruntime(row)
            self.note(common.markdown_row(row.cells()))
            self.write_json()

    async def run(self) -> None:
        try:
            await self.prepare()
            self.machine = describe_machine(self.options.device, self.options.threads)
            for name in self.options.workloads:
                await self.time_workload(name)
        finally:
            await asyncio.gather(*(process.stop() for process in self.processes))

    # Reporting

    def write_json(self) -> None:
        if not self.options.json:
            return
        report = {
            "machine": self.machine,
            "arguments": sys.argv[1:],
            "versions": versions(),
            "rows": [
                asdict(row) | {"speed_up": row.speed_up(), "result": row.result()}
                for row in self.rows
            ],
        }
        # JSON has no infinity: such an error becomes a string.
        plain = json.loads(json.dumps(report), parse_constant=str)
        self.options.json.write_text(json.dumps(plain, indent=1) + "\n")

    def summary(self) -> str:
        lines = ["", self.machine]
        for exporter in self.options.exporters:
            rows = [
                row
                for row in self.rows
                if row.exporter == exporter and row.workload not in FLOAT32_WORKLOADS
            ]
            ratios = [ratio for row in rows if row.result() == "ok" and (ratio := row.speed_up())]
            if ratios:
                lines.append(
                    f"{exporter}: geometric mean speed-up {statistics.geometric_mean(ratios):.2f}x"
                    f" over {len(ratios)} of {len(rows)} network workloads"
                )
        table = common.markdown_table(HEADS, [row.cells() for row in self.rows])
        return "\n".join([*lines, "", table])


def versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {n: version(n) for n in ("torch", "transformers", "timm", "onnxscript", "onnxruntime")}


def describe_machine(device: str, threads: int) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, threads: {threads}"


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="workloads: " + " ".join(WORKLOADS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", help="names, architectures (bert) or patterns; default: all")
    common.add_tenon_option(parser)
    add("--device", choices=["cuda", "cpu"], help="default: the best present")
    add("--precision", choices=["fp32", "tf32", "fp16", "bf16"], help="default: fp16 on a GPU")
    add("--exporters", default="ts,dynamo", help="ts (TorchScript), dynamo, or both (the default)")
    add("--peers", help=f"none, or some of {','.join(PEERS)}; the fastest is shown")
    add("--threads", type=int, default=cores, help="for Tenon and its peers on the CPU")
    add("--dynamic", action="store_true", help="build without --shape")
    add("--no-engine", action="store_true", help="run the ONNX files, with no `tenon build`")
    add("--build-flags", default="", metavar="FLAGS", help="more flags, as --build-flags='--a 1'")
    add("--bench-flags", default="", metavar="FLAGS", help="the same, for `tenon bench`")
    add("--jobs", type=int, default=cores, help="PyTorch processes, and builds, at once")
    add("--serial-builds", action="store_true", help="build one at a time, after the peers")
    add(
        "--prepare-timeout",
        type=float,
        metavar="S",
        help="then go on with what is ready (GPU: 300)",
    )
    add("--timeout", type=float, metavar="S", help="for each check and timing (GPU: 40)")
    add("--work", type=Path, metavar="DIR", help="keep and reuse exports, references and logs here")
    add("--json", type=Path, metavar="FILE", help="write all figures, anew after each row")
    add("--profile", type=Path, metavar="FILE", help="write every `tenon bench --profile` listing")
    options = parser.parse_intermixed_args()

    def chosen(text: str, known: Sequence[str]) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{', '.join(unknown)}: not among {', '.join(known)}")
        return names

    workloads: list[str] = []
    for pattern in ",".join(options.workloads or ["*"]).split(","):
        found = fnmatch.filter(WORKLOADS, pattern) or fnmatch.filter(WORKLOADS, pattern + "_*")
        workloads += found or chosen(pattern, list(WORKLOADS))
    options.workloads = list(dict.fromkeys(workloads))
    options.exporters = chosen(options.exporters, EXPORTERS)
    if options.peers is not None:
        options.peers = [] if options.peers == "none" else chosen(options.peers, PEERS)
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpu = options.device == "cuda"
    options.precision = options.precision or ("fp16" if gpu else "fp32")
    options.prepare_timeout = options.prepare_timeout or (300 if gpu else 3600)
    options.timeout = options.timeout or (40 if gpu else 900)
    if gpu and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    if gpu and "onnxruntime" in (options.peers or []):
        parser.error("onnxruntime is a peer on the CPU only")
    if options.jobs < 1 or options.threads < 1:
        parser.error("--jobs and --threads must be at least 1")
    if shutil.which(options.tenon) is None:
        parser.error(f"{options.tenon} cannot be run: run `make`, or give --tenon")
    for path in filter(None, [options.json, options.profile]):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("")
        except OSError as error:
            parser.error(str(error))
    return options


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="tenon-bench-") as temporary:
        scratch = Path(temporary)
        work = (options.work or scratch).resolve()
        work.mkdir(parents=True, exist_ok=True)
        # Tenon starts cold, and its builds share what they compile and tune.
        os.environ.setdefault("TENON_CACHE", str(scratch / "cache"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(work / "inductor"))
        # The peers already fill the cores; a pool of compilers each would only fight for them.
        share = min(max(options.jobs // (2 * len(options.workloads)), 1), 4)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(share))
        os.environ.setdefault("HF_HUB_OFFLINE", "1")
        benchmark = Benchmark(options, work, scratch)
        try:
            asyncio.run(benchmark.run())
        except KeyboardInterrupt:
            benchmark.note("interrupted")
        benchmark.write_json()
        print(benchmark.summary(), flush=True)
    return 0 if all(row.result() == "ok" for row in benchmark.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
