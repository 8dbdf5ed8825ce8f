"""Fills any of the reports' templates. Everything is escaped, and nothing is fetched."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup, escape

from . import charts
from .wording import describe_match


def _percent(share: float, digits: int = 0) -> str:
    return f"{100 * share:.{digits}f}\N{NO-BREAK SPACE}%"


def _marked(text: str, words: list[str]) -> Markup:
    """The escaped text, with the telling words highlighted."""
    from ..encoders.texts import WORD

    parts, done = [], 0
    for word in WORD.finditer(text):
        if word[0].lower() in words:
            parts += [escape(text[done : word.start()]), Markup("<mark>%s</mark>") % word[0]]
            done = word.end()
    return Markup().join([*parts, escape(text[done:])])


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(marked=_marked, percent=_percent, laid_out=charts.laid_out, match=describe_match)
    return templates


def render(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(**context)
