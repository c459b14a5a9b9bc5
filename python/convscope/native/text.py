"""Text on its way into the extension."""


def text_for_cpp(text: str) -> str:
    """A Python string may hold lone surrogates, which have no UTF-8."""
    return text.encode(errors="backslashreplace").decode()
