"""The GPU command's verdict and its page, from what gpu.json holds."""

import statistics
from collections import Counter

COLUMNS = {
    "step_seconds": ("Step, ms", lambda x: f"{x * 1e3:.3f}"),
    "forward_seconds": ("Forward, ms", lambda x: f"{x * 1e3:.3f}"),
    "backward_seconds": ("Backward, ms", lambda x: f"{x * 1e3:.3f}"),
    "share_of_copy": ("Share of copy bandwidth", "{:.0%}".format),
    "peak_bytes": ("Peak, MB", lambda x: f"{x / 1e6:.0f}"),
    "first_seconds": ("First step, s", "{:.1f}".format),
}
TESTS_FAILED, NO_TESTS = 1, 5  # pytest's exit statuses; a shard may have no tests
MOST_PROBLEMS = 20  # on the page


def results_of(runs):
    return {name: facts for run in runs for name, facts in run["results"].items()}


def parts(report):
    """The runs of each part of the command."""
    found = {"Tests": report["tests"]} if report["tests"] else {}
    found |= {f"Sanitizer, {tool}": [run] for tool, run in report["sanitizer"].items()}
    return found | {"Benchmark": [report["benchmark"]]}


def is_acceptable(name, facts):
    """A rival's wrong result is a finding, and no fault of this command or of tracefuse."""
    if facts["outcome"] == "differs":
        return not name.endswith(" tracefuse")
    return facts["outcome"] in ("passed", "skipped")


def problems(report):
    """(What went wrong, the details) for all that keeps the command from passing."""
    found = []
    for part, runs in parts(report).items():
        results = results_of(runs)
        faults = [
            (f"{name}: {facts['outcome']}", facts.get("error") or facts.get("mismatch") or "")
            for name, facts in results.items()
            if not is_acceptable(name, facts)
        ]
        explained = (
            [[0], [NO_TESTS], [TESTS_FAILED]] if any(details for _, details in faults) else [[0], [NO_TESTS]]
        )
        stopped = [run for run in runs if run["exits"] not in explained]
        if stopped:
            found.append((f"{part}: exit statuses {stopped[0]['exits']}", stopped[0]["log"]))
        elif not any(facts["outcome"] == "passed" for facts in results.values()):
            found.append((f"{part}: nothing passed", runs[0]["log"]))
        found += faults
    return sorted(found, key=lambda problem: not problem[1])


def tally(results):
    counts = Counter(facts["outcome"] for facts in results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "nothing ran"


def speedups(results):
    """Over torch.compile, for each group of workloads. Our wrong results do not count."""
    ratios = {}
    for name, ours in results.items():
        workload, contestant = name.split()
        theirs = results.get(f"{workload} torch.compile", {})
        if contestant == "tracefuse" and ours["outcome"] == "passed" and "step_seconds" in theirs:
            ratios.setdefault(ours["group"], []).append(theirs["step_seconds"] / ours["step_seconds"])
    return [
        f"- Speed over torch.compile, {group}: {statistics.geometric_mean(each):.2f}x "
        f"(geometric mean of {len(each)}), at least {min(each):.2f}x."
        for group, each in ratios.items()
    ]


def table(results):
    rows = [["Workload", "Contestant", "Outcome", *(title for title, _ in COLUMNS.values())]]
    rows.append(["---"] * 3 + ["--:"] * len(COLUMNS))
    for name, facts in results.items():
        cells = [show(facts[key]) if key in facts else "" for key, (_, show) in COLUMNS.items()]
        rows.append([*name.split(), facts["outcome"], *cells])
    return [f"| {' | '.join(row)} |" for row in rows]


def skipped(report):
    lines = [
        f"- `{name}`: {facts['reason']}"
        for name, facts in results_of(report["tests"]).items()
        if facts["outcome"] == "skipped"
    ]
    return ["", "## Skipped", "", *lines] if lines else []


def failures(report):
    found = problems(report)
    lines = ["", "## Problems"] if found else []
    for title, details in found[:MOST_PROBLEMS]:
        lines += ["", f"- {title}", "", *(f"      {line}" for line in details.splitlines()[-15:])]
    if len(found) > MOST_PROBLEMS:
        lines += ["", f"gpu.json has {len(found) - MOST_PROBLEMS} more."]
    return lines


def markdown(report):
    results = dict(report["benchmark"]["results"])
    machine = results.pop("machine", None)
    lines = [f"A dry run on {report['target']}: these times mean nothing.", ""] if report["dry_run"] else []
    if machine:
        lines += [f"Run on {machine['device']} with torch {machine['torch']}.", ""]
    for part, runs in parts(report).items():
        lines.append(f"- {part}: {tally(results if part == 'Benchmark' else results_of(runs))}.")
    if report["tests"] and not report["sanitizer"]:
        lines.append("- compute-sanitizer was not found.")
    lines += [*speedups(results), "", *table(results), *skipped(report), *failures(report)]
    return "\n".join(lines) + "\n"
