import linecache
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import tracefuse
from tracefuse.inspect import flow, markup

SVG = "{http://www.w3.org/2000/svg}"
TAGS = set("div style pre span code b details summary table thead tbody tr th td".split())
TAGS |= set("svg g title rect text path".split())


class Page(HTMLParser):
    """The text of a display, which may have no tag or attribute that loads or runs anything."""

    def __init__(self, display):
        super().__init__()
        self.text = ""
        self.feed(display._repr_html_())

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS and not any(name.startswith(("on", "src", "href")) for name, _ in attributes)

    def handle_data(self, data):
        self.text += data * (self.lasttag != "style")


def drawn(picture):
    root = ElementTree.fromstring(picture.svg)
    return [text.text for text in root.iter(f"{SVG}text")], list(root.iter(f"{SVG}rect"))


def geometry(rectangle):
    x, y, width, height = (float(rectangle.get(key)) for key in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def two_regions(x, weight):
    return torch.softmax(x.sin() @ weight, -1)


@pytest.fixture
def compiled(cpu):
    compiled = cpu.jit(two_regions)
    compiled(torch.randn(4, 8, requires_grad=True), torch.randn(8, 8))
    return compiled


def test_a_highlighted_trace_has_the_text_of_the_trace(compiled):
    traces = tracefuse.last_traces(compiled)
    assert all(Page(trace).text == str(trace).rstrip() for trace in traces)
    assert '<span class="tf-k">def</span>' in traces[0]._repr_html_()
    assert all(str(trace).rstrip() in Page(traces).text for trace in traces)


def test_a_long_listing_says_what_it_leaves_out():
    assert "10 more lines" in markup.listing("x = 1\n" * (markup.MOST_LINES + 10))


def test_diff_takes_traces_names_and_positions(compiled):
    traces = tracefuse.last_traces(compiled)
    whole = tracefuse.diff(traces[0], traces[-1])
    assert whole == tracefuse.diff(compiled) == tracefuse.diff(compiled, "record", "torch")
    assert whole == tracefuse.diff(compiled, 0, -1)
    assert any(line.startswith("-") and "torch.softmax" in line for line in whole.lines)
    assert any(line.startswith("+") and "row_amax" in line for line in whole.lines)
    assert all(line in Page(whole).text and line in str(whole) for line in whole.lines)
    assert tracefuse.diff(compiled, "cpu", backward=True).lines
    same = tracefuse.diff(compiled, "vjp", "vjp")
    assert not same.lines and "no difference" in str(same) and "no difference" in Page(same).text


def test_one_removed_op_renumbers_nothing():
    compiled = tracefuse.jit(lambda x: (x.exp() + x.exp()).sin().cos().tanh().abs(), executors=["torch"])
    compiled(torch.ones(2))
    changed = [line for line in tracefuse.diff(compiled, "simplify").lines if line[0] in "+-"]
    assert len(changed) == 3 and not any("cos" in line for line in changed)


def test_mistakes(compiled):
    trace = tracefuse.last_traces(compiled)[0]
    for call in (tracefuse.diff, tracefuse.dataflow):
        with pytest.raises(ValueError, match="no stage 'fuse'; its stages are 'record'"):
            call(compiled, "fuse")
        with pytest.raises(ValueError, match="no stage 99"):
            call(compiled, 99)
        with pytest.raises(TypeError, match="jit returned"):
            call(two_regions)
        with pytest.raises(TypeError, match="compiled function"):
            call(trace, "vjp")
    compiled(torch.randn(4, 8), torch.randn(8, 8))
    with pytest.raises(ValueError, match="no backward"):
        tracefuse.dataflow(compiled, backward=True)


def test_regions_are_coloured_groups_around_their_ops(compiled, tmp_path):
    picture = tracefuse.dataflow(compiled)
    root = ElementTree.fromstring(picture.svg)
    ops = {g.find(f"{SVG}text").text: geometry(g.find(f"{SVG}rect")) for g in root.iter(f"{SVG}g")}
    regions = [rectangle for rectangle in drawn(picture)[1] if rectangle.get("class") == "region"]

    def inside(region):
        left, top, right, bottom = geometry(region)
        return {op for op, (x, y, *_) in ops.items() if left < x < right and top < y < bottom}

    first, second, third = map(inside, regions)
    assert first == {"sin"} and second == {"product"} and {"amax", "exp", "sum"} <= third
    assert ops["x"][1] < ops["sin"][1] < ops["product"][1] < ops["exp"][1] < ops["output 0"][1]
    assert regions[0].get("fill") != regions[1].get("fill")
    assert "sin" not in drawn(tracefuse.dataflow(compiled, detail=False))[0]
    assert "softmax" in drawn(tracefuse.dataflow(tracefuse.last_traces(compiled)[0]))[0]
    picture.save(tmp_path / "flow.svg")
    assert "light dark" in ElementTree.parse(tmp_path / "flow.svg").getroot().get("style")


@pytest.mark.parametrize("backward", [False, True])
def test_twelve_layers_are_drawn_once(cpu, backward):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(12)]
    compiled = cpu.jit(nn.Sequential(*layers))
    compiled(torch.randn(2, 4, 8))
    texts, folded = drawn(tracefuse.dataflow(compiled, backward=backward))
    _, unfolded = drawn(tracefuse.dataflow(compiled, backward=backward, fold=False))
    assert any(text.startswith(("repeated 11 times", "repeated 12 times")) for text in texts)
    assert len(folded) < min(60, len(unfolded) / 4)


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("", []),
        ("xabababy", [(0, 1, 1), (1, 2, 7), (7, 1, 8)]),
        ("aabcaabcaab", [(0, 4, 11)]),
        ("abcabd", [(at, 1, at + 1) for at in range(6)]),
    ],
)
def test_repeats(keys, runs):
    assert list(flow.repeats(keys, least=4)) == runs


def test_a_picture_has_a_limit(monkeypatch):
    def chain(x):
        for _ in range(50):
            x = x.sin()
        return x

    compiled = tracefuse.jit(chain, executors=["torch"])
    compiled(torch.ones(2))
    monkeypatch.setattr(flow, "MOST_BOXES", 10)
    assert "40 more steps" in drawn(tracefuse.dataflow(compiled, fold=False))[0]
    assert "repeated 50 times" in drawn(tracefuse.dataflow(compiled))[0]


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: None, lambda x: x.t(), lambda x: x[:0] + 1])
def test_programs_with_next_to_nothing_in_them(fn):
    compiled = tracefuse.jit(fn)
    compiled(torch.ones(2, 2))
    for display in (tracefuse.explain(compiled), tracefuse.diff(compiled), tracefuse.dataflow(compiled)):
        assert Page(display).text and str(display)


def test_a_split_program_shows_each_graph(cpu):
    compiled = tracefuse.jit(lambda x: x.sin() if x.exp().sum() > 0 else x)
    compiled(torch.ones(4))
    assert {"graph 1", "graph 2", "exp", "sin"} <= set(drawn(tracefuse.dataflow(compiled))[0])
    assert sum("def " in line for line in tracefuse.diff(compiled, context=99).lines) == 2


def test_users_text_stays_text(cpu, monkeypatch):
    hostile = '<img src=x onerror="1">&lt;\\N\x1b'
    source = f"def f(batch):\n    return batch[{hostile!r}].exp()  # </code></title><script>\n"
    file = "<b onclick=1>.py"
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    exec(compile(source, file, "exec"), scope := {})
    scope["f"].__name__ = hostile
    compiled = cpu.jit(scope["f"])
    for size in (2, 3):
        compiled({hostile: torch.ones(size, requires_grad=True)})
    report, picture = tracefuse.explain(compiled), tracefuse.dataflow(compiled)
    traces = (tracefuse.last_traces(compiled), *tracefuse.last_prologue_traces(compiled))
    assert all(Page(display).text for display in (*traces, tracefuse.diff(compiled), report.kernels[0]))
    for display in (report, picture):
        assert "</code></title><script>" in Page(display).text and hostile[:-1] in Page(display).text
    assert any("<img" in text for text in drawn(picture)[0]) and "\x1b" not in str(report) + str(picture)
