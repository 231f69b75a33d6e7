"""Escapes users' text for a terminal."""


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character as its Python escape, so that a terminal cannot interpret it."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_lines(text: str) -> str:
    """Return `text` with all control characters but its line feeds escaped."""
    return "\n".join(map(escape_control_characters, text.split("\n")))
