"""Rendering the HTML templates, with every value escaped."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from common.reports.overlays import get_class_color


def render_page(template: str, **values: object) -> str:
    """Render the file `template` with the variables in `values`."""
    environment = Environment(
        loader=PackageLoader("common.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["class_color"] = get_class_color
    page = environment.get_template(template).render(values)
    return page.encode(errors="backslashreplace").decode()  # A file's name need not be valid Unicode.
