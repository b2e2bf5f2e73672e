"""The generated part of docs/operators.md."""

import platform
import re
from collections import defaultdict

import torch

from .cases import ALL_DTYPES
from .modules import MODULES

_MARK = "<!-- Everything below is written by `python -m tests.support.opinfo --write`. -->"


def _share(some, verdicts):
    return f"{len(some)} ({100 * len(some) / len(verdicts):.1f}%)"


def _is_fused(verdict):
    return not (verdict.left or verdict.unrecorded or verdict.faults)


def _general(reason: str) -> str:
    for pattern, words in (
        (r" \(aten\.\S+", ""),
        (r"aten\.\S+", "an op"),
        (r"arguments\[\S+", "an argument"),
    ):
        reason = re.sub(pattern, words, reason)
    return reason


def _grouped(verdicts, key):
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[key(verdict)].append(verdict)
    return groups


def headline(verdicts):
    rows = ["| dtype | Operators | Calls | Match eager | No computing torch op | Not one graph |"]
    rows.append("|---|---|---|---|---|---|")
    for dtype, group in _grouped([v for v in verdicts if v.dtype in ALL_DTYPES], lambda v: v.dtype).items():
        kinds = (
            [v for v in group if not v.faults],
            [*filter(_is_fused, group)],
            [v for v in group if v.unrecorded],
        )
        shares = " | ".join(_share(kind, group) for kind in kinds)
        rows.append(f"| {dtype} | {len(group)} | {sum(v.cases for v in group)} | {shares} |")
    if others := [v for v in verdicts if v.dtype not in ALL_DTYPES]:
        rows += ["", "| Database | Mode | Entries | Runs | Match eager | Not one graph |"]
        rows.append("|---|---|---|---|---|---|")
    for (database, mode), group in _grouped(others, lambda v: (_database(v), v.dtype)).items():
        kinds = [v for v in group if not v.faults], [v for v in group if v.unrecorded]
        shares = " | ".join(_share(kind, group) for kind in kinds)
        rows.append(f"| `{database}` | {mode} | {len(group)} | {sum(v.cases for v in group)} | {shares} |")
    return "\n".join(rows)


def _database(verdict):
    return "module_db" if verdict.operator in MODULES else "optim_db"


def _names(verdicts):
    return ", ".join(f"`{name}`" for name in sorted({verdict.operator for verdict in verdicts}))


def write(page, verdicts, options):
    fp32 = [verdict for verdict in verdicts if verdict.dtype == "fp32"]
    faults = [
        f"| `{v.operator}` | {v.dtype} | {v.faults[0].replace('|', '/')} |" for v in verdicts if v.faults
    ]
    reasons = _grouped([v for v in fp32 if v.unrecorded], lambda v: _general(v.unrecorded))
    sections = [
        "## Coverage",
        f"torch {torch.__version__} on {platform.machine()}, executor `{options.executor}`, "
        f"`--samples {options.samples} --seed {options.seed}`.",
        headline(verdicts),
        "### Operators that do not match",
        "\n".join(["| Operator | dtype | First difference |", "|---|---|---|", *faults])
        if faults
        else "None.",
        "### Operators that are not one graph (fp32)",
        "Some sample cannot be recorded, so eager runs the operator.",
        "\n".join(f"- {reason}: {_names(group)}" for reason, group in sorted(reasons.items())),
        "### Operators that leave a computing torch op in the forward (fp32)",
        _names(v for v in fp32 if v.left and not v.unrecorded),
    ]
    page.write_text("\n\n".join([page.read_text().partition(_MARK)[0] + _MARK, *sections]) + "\n")
