"""Write a page of HTML that opens offline. Every value is escaped, so that users' text stays text."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from topofuse.common import files
from topofuse.reports.tables import Table, cell

Block = str | Path | Table  # a paragraph, a PNG file that is copied into the page, or a table


@dataclass(frozen=True)
class Card:
    """One item of a list that the reader can filter."""

    id: str
    facets: dict[str, str]  # what it can be filtered by; "result" also sets its colour
    lines: list[tuple[str, str]]
    picture: str | None  # a path from the page's folder


# The browser lays out only the cards in view, and fetches only their pictures, so thousands of cards stay quick.
TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{{ title }}</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em }
div { overflow-x: auto } body > img { max-width: 100% } table { border-collapse: collapse; font-size: 14px }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd } td { white-space: nowrap }
td:first-child, th:first-child { text-align: left }
nav { position: sticky; top: 0; z-index: 1; background: white; padding: .6em 0; border-bottom: 1px solid #ccc }
nav label { margin-right: 1.2em } select { max-width: 20em }
article { content-visibility: auto; contain-intrinsic-size: auto 230px; overflow-wrap: anywhere;
  font-size: 15px; margin: .8em 0; padding: .2em .8em; border-left: 5px solid #999 }
.right, .better { border-color: #1a7f37 } .wrong, .worse { border-color: #cf222e } .partly { border-color: #bf8700 }
article h2 { font-size: 14px; margin: .3em 0; color: #555 } article img { display: block; height: 128px }
dl { display: grid; grid-template-columns: 9em 1fr; gap: 2px 1em; margin: .4em 0 }
dt { color: #555 } dd { margin: 0; white-space: pre-wrap }
</style>
<h1>{{ title }}</h1>

{% for heading, blocks in sections.items() %}
  {% if heading %}
    <h2>{{ heading }}</h2>
  {% endif %}
  {% for block in blocks %}
    {% if block is string %}
      <p>{{ block }}</p>
    {% elif block is file %}
      <img alt="{{ heading }}" src="data:image/png;base64,{{ block | base64 }}">
    {% else %}
      <div><table>
      <tr>{% for value in block[0] %}<th>{{ value | cell }}</th>{% endfor %}</tr>
      {% for row in block[1:] %}
        <tr>{% for value in row %}<td>{{ value | cell }}</td>{% endfor %}</tr>
      {% endfor %}
      </table></div>
    {% endif %}
  {% endfor %}
{% endfor %}

{% if cards %}
  <nav>
  {% for facet in counts %}
    <label>{{ facet }} <select name="{{ facet }}">
    <option value="">all</option>
    {% for value, number in numbers[facet].items() %}
      <option value="{{ number }}">{{ value }} ({{ counts[facet][value] }})</option>
    {% endfor %}
    </select></label>
  {% endfor %}
  <output></output>
  </nav>
  {% for card in cards %}
    <article class="{{ card.facets.result }}"
      {%- for facet, value in card.facets.items() %} data-{{ facet }}="{{ numbers[facet][value] }}"{% endfor %}>
    <h2>{{ card.id }} · {{ card.facets.values() | join(" · ") }}</h2>
    {% if card.picture %}
      <div><img loading="lazy" alt="its frames" src="{{ card.picture }}"></div>
    {% endif %}
    <dl>{% for name, text in card.lines %}<dt>{{ name }}</dt><dd>{{ text }}</dd>{% endfor %}</dl>
    </article>
  {% endfor %}
  <script>
  const cards = document.querySelectorAll("article");
  const filters = [...document.querySelectorAll("select")];
  function show() {
    let shown = 0;
    for (const card of cards) {
      card.hidden = filters.some(filter => filter.value && filter.value !== card.dataset[filter.name]);
      shown += !card.hidden;
    }
    document.querySelector("output").value = `${shown} of ${cards.length}`;
  }
  filters.forEach(filter => filter.addEventListener("change", () => { show(); scrollTo(0, 0); }));
  addEventListener("pageshow", show);
  </script>
{% endif %}
</html>
"""

JINJA = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
JINJA.tests["file"] = lambda block: isinstance(block, Path)
JINJA.filters["base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
JINJA.filters["cell"] = cell


def page(path: Path, title: str, sections: Mapping[str, Sequence[Block]], cards: Sequence[Card] = ()) -> None:
    """Write each heading with its blocks, and then the cards under their filters. An empty heading is left out."""
    # A filter knows each value by a number, since an empty value stands for "all".
    facets = cards[0].facets if cards else {}
    counts = {facet: Counter(card.facets[facet] for card in cards) for facet in facets}
    numbers = {facet: {value: number for number, value in enumerate(sorted(counts[facet]))} for facet in facets}

    template = JINJA.from_string(TEMPLATE)
    html = template.render(title=title, sections=sections, cards=cards, counts=counts, numbers=numbers)
    # Text from a JSON file can hold half of a surrogate pair, which UTF-8 cannot encode.
    files.write_text(path, html.encode(errors="backslashreplace").decode() + "\n")
