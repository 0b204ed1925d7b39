"""CPU timers around a few functions. A worker that is forked later adds to the same totals."""

import inspect
import pkgutil
import sys
import threading
import time
from functools import wraps
from multiprocessing import RawArray

TIMED = {
    "codec": (
        "simplejpeg:decode_jpeg",
        "pipeline.media.image.webp:decode",
        "pipeline.media.image.png:decode",
        "PIL.ImageFile:ImageFile.load",
        "PIL.WebPImagePlugin:WebPImageFile.load",
    ),
    "resize": ("pipeline.media.resize:resize_into",),
    "reading the tar": ("pipeline.stages.reading.slice_reader:_bursts",),
}

_seconds = RawArray("d", len(TIMED))
_thread = threading.local()


def install():
    for part, names in enumerate(TIMED.values()):
        for name in names:
            _replace(name, part)


def read():
    return dict(zip(TIMED, _seconds, strict=True))


def _replace(name, part):
    module, _, path = name.partition(":")
    holder, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original = getattr(owner, attribute)
    timed = (_timed_steps if inspect.isgeneratorfunction(original) else _timed)(original, part)
    importers = [found for known, found in sys.modules.items() if known.startswith("pipeline.")]
    for place in (owner, *importers):
        if place is owner or vars(place).get(attribute) is original:
            setattr(place, attribute, timed)


def _timed(function, part):
    @wraps(function)
    def timed(*args, **options):
        if getattr(_thread, "is_timing", False):  # one timed function has called another
            return function(*args, **options)
        _thread.is_timing, started = True, time.thread_time()
        try:
            return function(*args, **options)
        finally:
            _seconds[part] += time.thread_time() - started
            _thread.is_timing = False

    return timed


def _timed_steps(generator, part):
    step, end = _timed(next, part), object()

    @wraps(generator)
    def timed(*args, **options):
        items = generator(*args, **options)
        while (item := step(items, end)) is not end:
            yield item

    return timed
