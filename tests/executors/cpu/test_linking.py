import shutil

import pytest
import torch
import torch.nn.functional as F

import tracefuse
from tracefuse.executors.build import cache, toolchain
from tracefuse.executors.cpu.executor import CpuExecutor


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The files that are compiled, starting from an empty cache."""
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_loaded", {})
    found, building = [], toolchain._building
    monkeypatch.setattr(toolchain, "_building", lambda *args: found.extend(args[1]) or building(*args))
    return found


def main_loops(sources):
    return sum(source.count("tf::address_of(") for source in sources)


def layer(x, w):
    return (x @ w).relu()


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def compiled_and_checked(fn, *shapes):
    torch.manual_seed(0)
    compiled, args = tracefuse.jit(fn, on_error="raise"), [torch.randn(shape) for shape in shapes]

    def check():
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=1e-4, atol=1e-4)

    check()
    return check


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_main_loop_is_compiled_once_and_outlives_the_cache(sources, compiler, tmp_path, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    first = compiled_and_checked(layer, (96, 64), (64, 80))
    compiled_and_checked(layer, (50, 32), (32, 48))
    assert (len(sources), main_loops(sources)) == (3, 1)
    assert not any("namespace tf::attention" in source for source in sources)

    toolchain._loaded.clear()
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(cache.folder().rename(tmp_path / "moved")))
    compiled_and_checked(layer, (96, 64), (64, 80))
    assert len(sources) == 3

    cache.clear()
    first()
    compiled_and_checked(layer, (96, 64), (64, 80))
    assert main_loops(sources) == 2


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(layer, [(96, 64), (64, 80)]), (attend, [(1, 2, 40, 16)] * 3)],
    ids=["product", "attention"],
)
def test_a_main_loop_is_started_before_the_passes(sources, fn, shapes, monkeypatch):
    seen, prepare = [], CpuExecutor.prepare
    monkeypatch.setattr(CpuExecutor, "prepare", lambda *a: seen.append(main_loops(sources)) or prepare(*a))
    compiled_and_checked(fn, *shapes)
    assert seen[0] == main_loops(sources) == 1
