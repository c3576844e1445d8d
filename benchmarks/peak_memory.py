"""The peak of host memory, for the benchmarks."""

import contextlib
import threading

import psutil


class HostPeak:
    """Samples the resident memory of this process and of each descendant. `bytes` is the most that one held."""

    def __init__(self, interval, descendants=False):
        self.bytes, self._interval, self._descendants = 0, interval, descendants
        self._done = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._sample, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._done.set()

    def _sample(self):
        own = psutil.Process()
        while not self._done.wait(self._interval):
            for process in [own, *(own.children(recursive=True) if self._descendants else ())]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self.bytes = max(self.bytes, process.memory_info().rss)
