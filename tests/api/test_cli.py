import re

import pytest

from tracefuse.cli import doctor, main
from tracefuse.executors import BUILT_IN
from tracefuse.executors.build import cache, toolchain


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "_loaded", {})
    return tmp_path / "cache"


def verdicts(text):
    return dict(re.findall(r"^  (\S+) +(.*)", text.partition("Executors")[2], re.MULTILINE))


def test_doctor_tries_every_executor(cpu, root, capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    found = verdicts(text)
    assert found.keys() >= BUILT_IN.keys() and "C++ compiler" in text and str(root) in text
    assert found["cpu"].startswith("works (2 kernels") and found["torch"] == "works"
    assert ("NVIDIA GPU" in found["cuda"]) == (BUILT_IN["cuda"].unavailable() == "no GPU is present")
    assert cache.folder() == root and not root.exists()


@pytest.mark.parametrize(
    ("compiler", "status", "verdict"), [("no-such-compiler", 0, "install g++"), ("false", 1, "FAILS")]
)
def test_doctor_without_a_working_compiler(monkeypatch, capsys, compiler, status, verdict):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(doctor, "known", lambda: {name: BUILT_IN[name] for name in ("cpu", "torch")})
    assert main(["doctor"]) == status
    found = verdicts(capsys.readouterr().out)
    assert verdict in found["cpu"] and found["torch"] == "works"


def test_cache_shows_its_size_and_clears_only_its_own(root, capsys):
    assert main(["cache"]) == main(["cache", "clear"]) == 0 and not root.exists()
    ours = cache.store("a.so", bytes(3 * 1024))
    theirs = [root / name for name in ("notes.txt", "objects/a.so", f"objects/{'0' * 32}.jpg", "names/b.txt")]
    for path in theirs:
        path.write_text("mine")
    (link := root / "objects" / f"{'1' * 32}.txt").symlink_to(theirs[0])
    capsys.readouterr()
    main(["cache", "size"])
    assert "1 entry, 3.0 KiB of at most 1.0 GiB" in capsys.readouterr().out
    ours.write_bytes(b"damaged")
    assert main(["cache", "clear"]) == 0 and "Removed 1 entry" in capsys.readouterr().out
    assert {path for path in root.rglob("*") if path.is_file()} == {*theirs, link}
