"""Self-contained HTML reports, without scripts or external resources."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from yolo4.file_io import write_atomically
from yolo4.reports.tables import replace_unprintable

GREEN, RED, GRAY = "#1a7f4b", "#c2372e", "#5b6470"
_PLOT_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser renders the text, so any writing system works
    "svg.hashsalt": "yolo4",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the reports' Matplotlib style. Figures must be created and saved within the block."""
    with matplotlib.rc_context(_PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def truncate_label(label: str, max_length: int = 44) -> str:
    """Return `label` as one line of at most `max_length` characters."""
    label = replace_unprintable(label)
    return label if len(label) <= max_length else label[: max_length - 1] + "…"


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as a reproducible SVG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def write_html_report(path: Path, template_name: str, **context: Any) -> None:
    """Render a file in templates/ with the variables in `context`, and write it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = _encode_data_url
    path.parent.mkdir(parents=True, exist_ok=True)
    html = environment.get_template(template_name).render(context)
    write_atomically(path, html.encode("utf-8", "backslashreplace"))


def _encode_data_url(image: Figure | Image.Image) -> str:
    if isinstance(image, Figure):
        return f"data:image/svg+xml;base64,{base64.b64encode(render_svg(image)).decode()}"
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
