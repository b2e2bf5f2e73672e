"""HTML for notebooks: highlighted code, and the style that all displays share.

Every colour is mixed with the page's own text colour, so a display suits any theme without asking which.
"""

from collections.abc import Iterable
from html import escape

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

MOST_LINES = 2000  # of one listing; a browser gets slow with many more

_TOKENS = {  # Pygments' classes
    "k kn kc kt kr ow cp": "#a040ff",
    "s s1 s2 sa se si": "#00a040",
    "m mi mf mh": "#e06000",
    "nf nb nn bp": "#0878ff",
}
_STYLE = (
    ".tf{font:13px/1.45 system-ui,sans-serif;text-align:left}"
    ".tf pre,.tf code{font:12px/1.5 ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace!important;"
    "color:inherit!important;background:none!important;padding:0!important}"
    ".tf pre{white-space:pre!important;margin:0!important;overflow:visible!important}"
    ".tf .tf-box{overflow:auto;max-height:36em;margin:4px 0;padding:8px;border-radius:6px;background:#8881}"
    ".tf summary{cursor:pointer;display:list-item}"
    ".tf .tf-title{font-weight:600;margin:10px 0 2px}"
    ".tf table{border-collapse:collapse;table-layout:auto!important;"
    "width:100%;max-width:76em;margin:0!important;color:inherit}"
    ".tf tr{background:none!important}"
    ".tf td,.tf th{text-align:left!important;vertical-align:top!important;padding:3px 12px 3px 0!important;"
    "font-size:13px;border:0;max-width:none!important}"
    ".tf th{font-weight:400}.tf tbody{border-top:1px solid #8884}"
    ".tf .tf-number{text-align:right!important;white-space:nowrap!important}"
    ".tf .tf-below{padding:0 0 5px 2em!important;max-width:0!important}"
    ".tf-report>details,.tf-report>.tf-title{margin-bottom:10px}"
    ".tf .tf-picture{overflow:auto}"
    ".tf .tf-added,.tf .tf-removed{display:inline-block;min-width:100%}"
    ".tf .tf-added{background:#00c04028}.tf .tf-removed{background:#ff304028}"
    ".tf th,.tf .tf-dim,.tf .tf-c1,.tf .tf-cm{color:color-mix(in srgb,currentColor 70%,transparent)}"
) + "".join(
    f"{','.join(f'.tf .tf-{name}' for name in names.split())}"
    f"{{color:color-mix(in srgb,{hue} 62%,currentColor)}}"
    for names, hue in _TOKENS.items()
)


class _Formatter(HtmlFormatter):
    def _get_css_classes(self, token: object) -> str:
        """Most tokens keep the text's colour. Without their tags a listing is a third of the size."""
        name = super()._get_css_classes(token)  # type: ignore[misc]
        return name if f".{name}," in _STYLE or f".{name}{{" in _STYLE else ""


def highlighted(source: str, language: str = "python") -> list[str]:
    """The HTML of each line."""
    lexer = get_lexer_by_name(language, stripnl=False)
    return highlight(source, lexer, _Formatter(nowrap=True, classprefix="tf-")).removesuffix("\n").split("\n")


def box(lines: Iterable[str], left_out: int = 0) -> str:
    """Lines of HTML as a listing that scrolls."""
    rest = [dim(f"... and {left_out:,} more lines, which print() shows")] if left_out > 0 else []
    return '<div class="tf-box"><pre>' + "\n".join([*lines, *rest]) + "</pre></div>"


def listing(source: str, language: str = "python", most: int = MOST_LINES) -> str:
    lines = source.splitlines()
    return box(highlighted("\n".join(lines[:most]), language), len(lines) - most)


def dim(text: str) -> str:
    return f'<span class="tf-dim">{escape(text)}</span>'


def folded(summary: str, content: str, is_open: bool = False) -> str:
    """A section that opens on a click. `summary` and `content` are HTML."""
    return f"<details{' open' if is_open else ''}><summary>{summary}</summary>{content}</details>"


def styled(content: str) -> str:
    return f'<div class="tf"><style>{_STYLE}</style>{content}</div>'
