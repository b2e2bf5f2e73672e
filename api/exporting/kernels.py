"""The kernels of an export: their source files, and the Python that builds and launches them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from tracefuse.executors.build import cache, toolchain
from tracefuse.executors.cpu import build, recurrence
from tracefuse.executors.cpu.executor import CpuExecutor, bind, slots_of
from tracefuse.executors.cuda import launch, nvrtc
from tracefuse.executors.cuda.simulator import simulator
from tracefuse.executors.cuda.simulator.executor import SimulatedCudaExecutor, simulate
from tracefuse.executors.fusion.executor import is_region
from tracefuse.reproduce.bundle import Bundle
from tracefuse.tracer.trace import Op

from . import standalone


class Kernels:
    """`launchers` has the function of each region as its executor wrote it, and `sources` the files."""

    def __init__(self, ops: Sequence[Op], bundle: Bundle) -> None:
        self.launchers: list[str] = []
        self.sources: dict[str, str] = {}
        self._bundle = bundle
        self._groups: dict[tuple[Any, torch.device], dict[str, Any]] = {}  # by executor and device, then name
        bundle.swap(toolchain.load_libraries, standalone.load_libraries)
        bundle.swap(cache.lookup, standalone.lookup)
        bundle.swap(cache.store, standalone.store)
        if any(op.symbol.name.startswith("recurrence_") for op in ops):
            for name, text in (("prelude.h", build.PRELUDE), ("recurrence.h", recurrence.SOURCE)):
                self.sources[name] = text
                bundle.swap(text, f"{bundle.spell(standalone.source)}({name!r})")
        for op in {op.symbol.run: op for op in ops if is_region(op)}.values():
            region: Any = op.symbol
            for kernel in region.kernels:
                self._groups.setdefault((region.executor, op.outputs[0].device), {})[kernel.name] = kernel
                bundle.swap(region.run.__globals__[kernel.name], kernel.name)
                bundle.taken.add(kernel.name)
            bundle.spell(region.run, f"launch_{region.name}")
            self.launchers.append(bundle.definitions.pop())

    def loading(self) -> Iterator[str]:
        """The statements that build the kernels and give each its name."""
        spell = self._bundle.spell
        for (executor, device), kernels in self._groups.items():
            is_cpu, read = isinstance(executor, CpuExecutor), spell(standalone.source)
            header, suffix = ("prelude.h", "cpp") if is_cpu else ("prelude.cuh", "cu")
            self._bundle.swap(build.PRELUDE if is_cpu else nvrtc.PRELUDE, f"{read}({header!r})")
            files = {f"{name}.{suffix}": f'#include "{header}"\n{k.body}' for name, k in kernels.items()}
            self.sources |= {header: executor.prelude, **files}
            yield from ("_files = [", *(f"    {file!r}," for file in files), "]")
            pairs = f"[(file.removesuffix('.cu'), {read}(file)) for file in _files]"
            if is_cpu:
                yield f"_built = {spell(build.load)}([{read}(file) for file in _files])"
            elif isinstance(executor, SimulatedCudaExecutor):
                self.sources["simulator.h"] = simulator.HEADER
                launcher = spell(partial(simulate, any_order=True))
                yield f"_built = [functools.partial({launcher}, k) for k in {spell(simulator.load)}({pairs})]"
            else:
                yield f"_built = {spell(launch.load)}({pairs}, {launch.ordinal(device)})"
            for position, (name, kernel) in enumerate(kernels.items()):
                built = f"_built[{position}]"
                built = f"{spell(bind)}({built}, {name!r}, {slots_of(kernel)!r})" if is_cpu else built
                yield f"{name} = {built}"
