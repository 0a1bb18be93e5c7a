"""Users' text in a card."""

import re


def escaped(text: object) -> str:
    """Return `text` on one line, in a form that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(text).split()))
