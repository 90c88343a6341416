"""Child processes for run.py: each has a log, and ends with its children when it is stopped."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]


class StepError(Exception):
    """A step failed. The message is short; `log` is the end of what the step printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class Process:
    def __init__(self, step: str, log: Path, child: asyncio.subprocess.Process) -> None:
        self.step = step
        self.log = log
        self.child = child

    @classmethod
    async def start(
        cls, step: str, log: Path, command: Sequence[str], worker: bool = False
    ) -> "Process":
        with log.open("w") as file:
            try:
                child = await asyncio.create_subprocess_exec(
                    *command,
                    stdin=asyncio.subprocess.PIPE if worker else asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE if worker else file,
                    stderr=file,
                    env=os.environ | ({"OMP_NUM_THREADS": "1"} if worker else {}),
                    preexec_fn=os.setpgrp,
                )
            except OSError as error:
                raise StepError(f"{step}: {error}") from error
        return cls(step, log, child)

    def failure(self, cause: str) -> StepError:
        log = self.log.read_text(errors="replace")[-4000:]
        lines = [line.strip() for line in log.splitlines() if line.strip()]
        causes = [i for i, line in enumerate(lines) if "error:" in line.lower()]
        shown = lines[causes[-1] :][:3] if causes else lines[-2:]
        return StepError(f"{self.step} {cause}: {' / '.join(shown)[:400]}".rstrip(": "), log)

    def ending(self) -> StepError:
        status = self.child.returncode or 0
        killed = f"was killed ({signal.strsignal(-status)})" if status < 0 else None
        return self.failure(killed or f"exited with status {status}")

    async def stop(self) -> None:
        if self.child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            with suppress(asyncio.TimeoutError):  # a process stuck in a driver may never go
                await asyncio.wait_for(self.child.wait(), 10)

    async def finish(self, timeout: float) -> None:
        """Wait for a successful exit."""
        try:
            if await asyncio.wait_for(self.child.wait(), max(timeout, 0)) != 0:
                raise self.ending()
        except asyncio.TimeoutError:
            raise self.failure("timed out") from None
        finally:
            await self.stop()

    async def hear(self, timeout: float) -> Message:
        """Wait for a worker's next answer. A worker that gives none is stopped."""
        assert self.child.stdout is not None
        try:
            line = await asyncio.wait_for(self.child.stdout.readline(), max(timeout, 0))
        except asyncio.TimeoutError:
            await self.stop()
            raise self.failure("timed out") from None
        if not line:
            await self.finish(10)
            raise self.ending()
        message: Message = json.loads(line)
        return message

    def release(self) -> None:
        """Let a waiting worker go on."""
        assert self.child.stdin is not None
        self.child.stdin.write(b"\n")


def worker_command(**request: object) -> list[str]:
    script = Path(__file__).resolve().with_name("worker.py")
    return [sys.executable, str(script), json.dumps(request, default=str)]
