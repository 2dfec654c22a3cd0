"""Write a report as one HTML file that opens offline, with its pictures inside it."""

import base64
import html
from pathlib import Path

from topofuse.common import files
from topofuse.reports.tables import Table, cell

STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em }
img { max-width: 100% } div { overflow-x: auto } table { border-collapse: collapse; font-size: 14px }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd } td { white-space: nowrap }
td:first-child, th:first-child { text-align: left }
"""


def _tag(name: str, value: object) -> str:
    return f"<{name}>{html.escape(cell(value))}</{name}>"


def _picture(png: Path, description: str) -> str:
    data = base64.b64encode(png.read_bytes()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{data}">'


def _table(table: Table) -> str:
    lines = ["<div><table>"]
    for index, row in enumerate(table):
        name = "th" if index == 0 else "td"
        cells = "".join(_tag(name, value) for value in row)
        lines.append(f"<tr>{cells}</tr>")
    lines.append("</table></div>")
    return "\n".join(lines)


def page(path: Path, title: str, sections: dict[str, list[str | Path | Table]]) -> None:
    """Write a page. `sections` has, for each heading, its paragraphs, PNG files and tables in order."""
    parts = [
        "<!doctype html>",
        '<html lang="en">',
        '<meta charset="utf-8">',
        _tag("title", title),
        f"<style>{STYLE}</style>",
        _tag("h1", title),
    ]
    for heading, blocks in sections.items():
        parts.append(_tag("h2", heading))
        for block in blocks:
            if isinstance(block, str):
                parts.append(_tag("p", block))
            elif isinstance(block, Path):
                parts.append(_picture(block, heading))
            else:
                parts.append(_table(block))
    parts.append("</html>")
    files.write_text(path, "\n".join(parts) + "\n")
