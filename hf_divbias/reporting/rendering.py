"""The templates of the pages."""

from jinja2 import Environment, PackageLoader, StrictUndefined

PAGES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
"""It escapes all text, and compiles each template once."""
PAGES.filters |= {"percent": lambda share: f"{100 * share:.1f}", "commas": lambda number: f"{number:,}"}
