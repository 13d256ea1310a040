"""Keeps text from a data file from driving the terminal."""


def printable(text: str) -> str:
    """Shows control, direction and other invisible characters as escapes. Line breaks stay."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
