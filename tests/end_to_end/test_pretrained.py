"""A pretrained model fine-tunes and generates on the `cuda` executor."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.support import hostgpu

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2_on_cuda.py"
SMALL = "--layers=2 --steps=2 --length=8 --new-tokens=3"


@pytest.mark.slow
def test_smollm2_has_eagers_losses_and_tokens(cuda, monkeypatch, capsys):
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLE))
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hub.hf_hub_download(example["NAME"], file)
    except Exception as error:  # each HTTP client has its own errors
        pytest.skip(f"cannot fetch {example['NAME']}: {type(error).__name__}")
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *(SMALL.split() if hostgpu.is_active() else ())])
    assert example["main"]() == 0
    assert "the same" in capsys.readouterr().out
