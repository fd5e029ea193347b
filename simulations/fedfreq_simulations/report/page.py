"""HTML from text. Everything that is not already ``Html`` is escaped."""

import base64
import html
from collections.abc import Iterable, Sequence

from fedfreq.results.text import printable

# The page may load nothing and run nothing, whatever ends up in it.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: .5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
h1, p, dd { overflow-wrap: anywhere }
img { max-width: 100% } summary { cursor: pointer; margin-top: 1.5rem; font-weight: 600 }
.warning { background: #fff4e0; border-left: 4px solid #d55e00; padding: .4rem .8rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1.2rem }
dt { font-weight: 600 } dd { margin: 0 }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid #1c2430 } tr:nth-child(even) { background: #f3f5f8 }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere;
  min-width: 8rem; unicode-bidi: isolate }
"""


class Html(str):
    """Markup made by this module."""


def tag(name: str, *content: str, css: str = "") -> Html:
    inner = "".join(part if isinstance(part, Html) else _text(part) for part in content)
    opening = f'{name} class="{css}"' if css else name
    return Html(f"<{opening}>{inner}</{name}>")


def warnings(lines: Iterable[str]) -> list[Html]:
    return [tag("p", line, css="warning") for line in lines]


def terms(entries: Iterable[tuple[str, str]]) -> Html:
    return tag(
        "dl", *(part for term, said in entries for part in (tag("dt", term), tag("dd", said)))
    )


def table(cells: Sequence[Sequence[str]]) -> Html:
    """The first row is the header."""
    rows = [
        tag("tr", *(tag("td" if number else "th", cell) for cell in row))
        for number, row in enumerate(cells)
    ]
    return tag("div", tag("table", *rows), css="table")


def titled(views: Iterable[tuple[str, Sequence[Sequence[str]]]]) -> list[Html]:
    return [part for title, cells in views for part in (tag("p", title), table(cells))[not title :]]


def folded(title: str, content: Html) -> Html:
    return tag("details", tag("summary", title), content)


def image(png: bytes, about: str) -> Html:
    source = base64.b64encode(png).decode()
    return Html(f'<p><img alt="{_text(about)}" src="data:image/png;base64,{source}"></p>')


def page(title: str, parts: Iterable[Html]) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            tag("title", title),
            f"<style>{_STYLE}</style>",
            tag("h1", title),
            *parts,
            "</html>\n",
        ]
    )


def _text(text: str) -> str:
    return html.escape(printable(text, 2000))
