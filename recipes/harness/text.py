"""Classes and files are named by other people. Wherever a name is shown, it must stay text."""

import unicodedata


def printable(name: str) -> str:
    """Spell out control characters, which a terminal would obey, and bytes that are not UTF-8."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in name)


def csv_cell(name: str) -> str:
    """A spreadsheet would take a cell that starts with one of = + - @ for a formula, unless a quote comes first."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def file_error(error: object) -> str:
    """What is wrong with a file, less the advice about a loader, which a recipe's user has no hold of."""
    return printable(str(error).replace(", or give the DataLoader skip_errors=OSError", ""))
