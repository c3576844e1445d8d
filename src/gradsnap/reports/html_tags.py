"""Build HTML in which every string is text unless `tag` made it."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from gradsnap.golden.summary import printable


class Markup(str):
    """Already HTML."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(element: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """`class_` is written `class`, and `aria_label` `aria-label`. Whatever is None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{element}{written}>{_join(children)}</{element}>")


def _join(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return html.escape("\n".join(map(printable, content.split("\n"))), quote=False)
    return "".join(map(_join, content))
