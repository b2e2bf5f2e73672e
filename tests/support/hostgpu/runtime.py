"""The bindings that a CUDA build of torch has, so that `torch.cuda` runs its own Python code."""

import importlib
import time
from types import SimpleNamespace

import torch

from . import probes

DEVICES = 2
CARD = SimpleNamespace(
    name="host GPU",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_multi_processor=2048,
)


class _StreamBase(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda" if device is None else device)

    @property
    def cuda_stream(self):
        return self.stream_id


class _EventBase(torch.Event):
    def __new__(cls, enable_timing, **options):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @property
    def cuda_event(self):
        return self.event_id

    def record(self, stream):
        super().record(stream)
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        return (end._seconds - self._seconds) * 1e3


def install():
    _install_devices()
    _install_streams()
    _install_memory()


def _install_devices():
    cuda, bindings = torch.cuda, torch._C
    cuda._initialized = True
    cuda.is_available = lambda: True
    cuda.device_count = lambda: DEVICES
    cuda._get_device_properties = lambda index: CARD
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.default_generators = (torch.default_generator,) * DEVICES
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo tells the two apart
    bindings._cuda_setDevice = bindings._accelerator_setDeviceIndex
    bindings._cuda_getDevice = bindings._accelerator_getDeviceIndex
    bindings._cuda_synchronize = lambda: bindings._accelerator_synchronizeDevice(cuda.current_device())


def _exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def _install_streams():
    cuda, bindings = torch.cuda, torch._C
    bindings._CudaStreamBase, bindings._CudaEventBase = _StreamBase, _EventBase
    streams = importlib.reload(cuda.streams)  # its classes were derived from placeholders
    del streams.Stream.__new__  # it refuses a CPU build
    cuda.Stream, cuda.Event = streams.Stream, streams.Event
    bindings._cuda_getCurrentStream = _current_stream
    bindings._cuda_getDefaultStream = lambda index: (0, *_current_stream(index)[1:])
    bindings._cuda_setStream = lambda **identity: bindings._accelerator_setStream(torch.Stream(**identity))
    cuda.graphs._cuda_isCurrentStreamCapturing = probes.is_capturing


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _install_memory():
    """No allocator keeps statistics, and a CPU build cannot allocate a CUDA storage but through a tensor."""
    cuda, storage = torch.cuda, torch.UntypedStorage
    cuda.memory_allocated = cuda.max_memory_allocated = cuda.memory_reserved = lambda device=None: 0
    cuda.mem_get_info = lambda device=None: (CARD.total_memory, CARD.total_memory)
    cuda.reset_peak_memory_stats = lambda device=None: None
    torch._C._cuda_emptyCache = lambda: None
    storage.clone = lambda self: _bytes_of(self).clone().untyped_storage()
    storage.to = lambda self, *, device, non_blocking=False: _bytes_of(self).to(device).untyped_storage()
    storage.cpu = lambda self: self.to(device="cpu")


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
