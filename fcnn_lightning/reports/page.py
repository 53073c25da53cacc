"""A self-contained HTML page. All text is escaped here, and nowhere else."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from ..errors import InputError
from ..storage import write_atomically
from .figures import Picture

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h1, p { overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5dae1; break-after: avoid; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92rem; }
th, td { padding: .2rem 1rem .2rem 0; text-align: left; border-bottom: 1px solid #e8ebef; }
.lead { font-size: 1.15rem; background: #eef4fb; padding: .8rem 1rem; border-radius: 6px; }
.warning { background: #fff3dc; padding: .8rem 1rem; border-radius: 6px; }
"""


class Page:
    def __init__(self, path: Path, title: str) -> None:
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"the report's name must end in .html, unlike {path}")
        self.path, self.title = path, escape(title)
        self.parts = [f"<h1>{self.title}</h1>"]

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str, style: str = "") -> None:
        self.parts.append(f'<p class="{style}">{escape(text)}</p>')

    def table(self, rows: Sequence[Sequence[object]]) -> None:
        lines = []
        for n, row in enumerate(rows):
            tag, cells = "td" if n else "th", [escape(str(cell)) for cell in row]
            cells = cells if n else [cell.replace(".", ".<wbr>") for cell in cells]  # a setting's name may wrap there
            lines.append("<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>")
        self.parts.append(f"<div><table>{''.join(lines)}</table></div>")

    def figure(self, name: str, picture: Picture) -> None:
        """Embed a figure, and save it as a PNG beside the page too."""
        png = picture._repr_png_()
        write_atomically(self.path.with_name(f"{self.path.stem}-{name}.png"), png)
        self.parts.append(picture.as_html(name.replace("-", " "), png))

    def write(self) -> Path:
        head = (
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        )
        write_atomically(
            self.path, "\n".join([head, f"<title>{self.title}</title><style>{STYLE}</style>", *self.parts])
        )
        return self.path
