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


def page(path: Path, title: str, sections: dict[str, list[str | Path | Table]]) -> None:
    """One file that opens offline. Under each heading: paragraphs, PNG files and tables."""

    def tag(name: str, value: object) -> str:
        return f"<{name}>{html.escape(cell(value))}</{name}>"

    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        tag("title", title),
        f"<style>{STYLE}</style>",
    ]
    parts.append(tag("h1", title))
    for heading, blocks in sections.items():
        parts.append(tag("h2", heading))
        for block in blocks:
            if isinstance(block, str):
                parts.append(tag("p", block))
            elif isinstance(block, Path):
                data = base64.b64encode(block.read_bytes()).decode()
                parts.append(f'<img alt="{html.escape(heading)}" src="data:image/png;base64,{data}">')
            else:
                rows = [
                    "".join(tag("td" if index else "th", value) for value in row) for index, row in enumerate(block)
                ]
                parts.append("<div><table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table></div>")
    files.write_text(path, "\n".join(parts) + "\n</html>\n")
