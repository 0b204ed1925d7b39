"""Reads the output of a `pipe:` command as a file."""

import os
import signal
import subprocess
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain

from pipeline.base.errors import StorageError
from pipeline.base.threads import lazy
from pipeline.storage.file import HEAD_BYTES, File, Info, from_offset


class PipeFile(File):
    """The output of a command. Only the user can name one, never an index."""

    has_ranges = False
    _started: Generator[bytes, None, None] | None = None

    @lazy
    def info(self) -> Info:
        self._started = self._run()
        return Info(-1, "", next(self._started, b""))

    def chunks(self, offset: int = 0) -> Iterator[bytes]:
        head = self.info.head
        output = self._started
        self._started = None
        if output is None:  # going back means running the command again
            output = self._run()
            head = b""
        with closing(output):
            yield from from_offset(chain([head], output), offset)

    def read(self, offset: int, length: int) -> bytes:
        raise StorageError(f"{self.name} can be read only from start to end")

    def close(self) -> None:
        if self._started is not None:
            self._started.close()

    def _run(self) -> Generator[bytes, None, None]:
        # pipefail, so that `curl ... | gunzip` fails when curl does.
        command = ["bash", "-o", "pipefail", "-c", self.location.url.removeprefix("pipe:")]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            assert process.stdout is not None
            try:
                while len(chunk := process.stdout.read(HEAD_BYTES)) == HEAD_BYTES:
                    yield chunk
                # Check the status before yielding the last bytes. Otherwise the parser would report
                # a failed command as a damaged tar.
                status = process.wait()
                if status:
                    raise StorageError(f"{self.name} failed with exit status {status}")
                if chunk:
                    yield chunk
            finally:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
