"""A stand-in for the CUDA driver, so that CuPy's real launch path runs without a GPU.

`run(scenario)` calls `scenario(driver)` in a subprocess, because the stub patches CuPy and torch for good.
There `launch.load` works; every launch lands in `driver.launches` and runs in the simulator on CPU memory.
It shows what CuPy sends, not what a GPU accepts.
"""

import contextlib
import ctypes
import gc
import runpy
import struct
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tracefuse.executors.build import toolchain
from tracefuse.executors.cuda import nvrtc
from tracefuse.executors.cuda.simulator import simulator

SOURCE = r"""
struct Request {
  const char *path, *name;
  long device, dims[6], shared_bytes, stream;
  void** args;
  long granted;
};
static int (*on_launch)(Request*);
static int device, pushed_over;
static long modules, functions;
static Request table[1 << 14], loaded[1 << 14];
extern "C" {
char* strdup(const char*);
void stub_listen(int (*callback)(Request*)) { on_launch = callback; }
int* stub_device() { return &device; }
int cuGetErrorName(int, const char** text) { *text = "STUB_ERROR"; return 0; }
int cuGetErrorString(int, const char** text) { *text = "see driver.error"; return 0; }
int cuModuleLoad(Request** module, const char* path) {
  *(*module = loaded + modules++) = {strdup(path), 0, device};
  return 0;
}
int cuModuleLoadData(Request** module, const void*) { return cuModuleLoad(module, ""); }
// The context of a device is its number plus one.
int cuCtxGetCurrent(long* context) { *context = device + 1; return 0; }
int cuCtxPushCurrent_v2(long context) { pushed_over = device, device = context - 1; return 0; }
int cuCtxPopCurrent_v2(long* context) { *context = device + 1, device = pushed_over; return 0; }
int cuModuleUnload(void*) { return 0; }
int cuModuleGetFunction(Request** function, Request* module, const char* name) {
  *(*function = table + functions++) = {module->path, strdup(name), module->device};
  return 0;
}
int cuFuncSetAttribute(Request* function, int attribute, int value) {
  if (attribute == 8) function->granted = value;
  return 0;
}
int cuLaunchKernel(Request* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, long stream, void** args, void**) {
  if (f->device != device || (shared_bytes > 48 * 1024 && shared_bytes > f->granted)) return 1;
  Request request = {f->path, f->name, device, {gx, gy, gz, bx, by, bz}, shared_bytes, stream, args};
  return on_launch(&request);
}
}
"""


class Request(ctypes.Structure):
    _fields_ = (
        ("path", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("device", ctypes.c_long),
        ("dims", ctypes.c_long * 6),
        ("shared_bytes", ctypes.c_long),
        ("stream", ctypes.c_long),
        ("args", ctypes.POINTER(ctypes.c_void_p)),
    )


@dataclass(frozen=True)
class Launch:
    """What the driver received. `args` is read as a GPU would, by the kernel's own signature."""

    name: str
    arch: str
    device: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    args: tuple[int | float, ...]


class Driver:
    """Two devices, an sm_90 and an sm_80.

    Set `streams[device]` to change torch's current stream, and `simulate = False` to record only.
    When the simulator refuses a launch, CuPy raises its driver error and `error` holds the cause.
    """

    capabilities = ((9, 0), (8, 0))
    shared_limits = (227 * 1024, 163 * 1024)

    def __init__(self):
        self.launches = []
        self.streams = [0, 0]
        self.simulate = True
        self.error = None
        self._compiled = {}
        self._expected = {}
        library = toolchain.load_libraries([SOURCE], ["-Wl,-soname,libcuda.so.1"])[0]
        library.stub_device.restype = ctypes.POINTER(ctypes.c_int)
        self._device = library.stub_device()
        self._listener = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Request))(self._on_launch)
        library.stub_listen(self._listener)
        self._patch_cupy()
        self._patch_torch()
        self._compile, nvrtc.compile = nvrtc.compile, self._compile_and_remember

    @property
    def current_device(self):
        return self._device[0]

    @contextlib.contextmanager
    def device(self, index):
        before, self._device[0] = self._device[0], index
        try:
            yield
        finally:
            self._device[0] = before

    def expect(self, name, signature):
        """Record the launches of a kernel that CuPy compiles, given a `struct` letter for each parameter."""
        self._expected[name] = signature

    def _compile_and_remember(self, source, arch):
        cubin = self._compile(source, arch)
        self._compiled[str(cubin.path)] = source.removeprefix(nvrtc.PRELUDE), arch
        return cubin

    def _attribute(self, attribute, device):
        major, minor = self.capabilities[device]
        return {75: major, 76: minor, 97: self.shared_limits[device]}.get(attribute, 0)

    def _patch_cupy(self):
        """Replace the C functions that CuPy's modules import from its runtime, before they import them."""
        from cupy_backends.cuda.api import runtime

        c_int, function, api = ctypes.c_int, ctypes.PYFUNCTYPE, ctypes.pythonapi
        self._replacements = {
            "getDevice": function(c_int, c_int)(lambda _: self.current_device),
            "getDeviceCount": function(c_int, c_int)(lambda _: len(self.capabilities)),
            "deviceGetAttribute": function(c_int, c_int, c_int, c_int)(lambda a, d, _: self._attribute(a, d)),
            "setDevice": function(ctypes.py_object, c_int, c_int)(
                lambda d, _: self._device.__setitem__(0, d)
            ),
            "_ensure_context": function(ctypes.py_object)(lambda: None),
        }
        for name, replacement in self._replacements.items():
            api.PyCapsule_SetPointer(ctypes.py_object(runtime.__pyx_capi__[name]), replacement)
        import cupy

        cupy.cuda.runtime.getDevice = lambda: self.current_device
        cupy.cuda.runtime.deviceGetAttribute = self._attribute

    def _patch_torch(self):
        torch.cuda.device = self.device
        torch.cuda.get_device_capability = lambda device: self.capabilities[device]
        torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=self.streams[device])
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            torch._C._cuda_getCurrentRawStream = lambda device: self.streams[device]

    def _on_launch(self, pointer):
        try:
            self._receive(pointer.contents)
        except Exception as error:
            self.error = error
            return 719
        return 0

    def _receive(self, request):
        name, (body, arch) = request.name.decode(), self._compiled.get(request.path.decode(), (None, None))
        kernel = simulator.load([(name, body)])[0] if body else None
        args = tuple(
            struct.unpack(letter, ctypes.string_at(request.args[at], struct.calcsize(letter)))[0]
            for at, letter in enumerate(kernel.signature if kernel else self._expected[name])
        )
        grid, block = tuple(request.dims[:3]), tuple(request.dims[3:])
        self.launches.append(
            Launch(name, arch, request.device, grid, block, request.shared_bytes, request.stream, args)
        )
        if self.simulate and kernel:
            memory = storages_holding([arg for arg, kind in zip(args, kernel.signature) if kind == "P"])
            kernel(grid[0], block[0], request.shared_bytes, args, (), memory, any_order=True)


def storages_holding(pointers):
    """The (address, nbytes) of each live CPU tensor's storage that one of `pointers` points into."""
    plain = (torch.Tensor, torch.nn.Parameter)
    ranges = set()
    for tensor in gc.get_objects():
        if type(tensor) in plain and tensor.is_cpu:
            with contextlib.suppress(RuntimeError):  # Sparse and wrapped tensors have no storage.
                ranges.add((tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))
    return [(start, size) for start, size in ranges if any(start <= p < start + size for p in pointers)]


def run(scenario):
    """Call `scenario(driver)`, a function at the top level of a test file, in a process with the stub."""
    if sys.platform != "linux":
        pytest.skip("the stub driver needs Linux")
    for what, found in (
        ("CuPy", find_spec("cupy")),
        ("NVRTC", nvrtc.available()),
        ("a C++ compiler", toolchain.compiler()),
    ):
        if not found:
            pytest.skip(f"needs {what}")
    if torch.cuda.is_available():
        pytest.skip("the real CUDA driver would be loaded in place of the stub")
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import main; main(*sys.argv[1:])"
    command = [sys.executable, "-c", start, scenario.__code__.co_filename, scenario.__name__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def main(file, name):
    driver = Driver()
    try:
        runpy.run_path(file)[name](driver)
    except BaseException as failure:
        if driver.error:
            failure.add_note(f"The stub last refused a launch with: {driver.error!r}")
        raise
