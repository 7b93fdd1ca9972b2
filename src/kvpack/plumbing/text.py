"""Makes text from files and users safe to put into a message."""

MAX_QUOTED = 120


def quoted(value: object) -> str:
    """Someone else's text or value for a message: on one line, of bounded length, and unable to steer a terminal."""
    if not isinstance(value, str):
        import reprlib

        too_long = isinstance(value, int) and value.bit_length() > 4 * MAX_QUOTED
        return "a huge number" if too_long else reprlib.repr(value)
    text = value if len(value) <= MAX_QUOTED else f"{value[:MAX_QUOTED]}..."
    return f"'{one_line(text)}'"


def one_line(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def first_line(error: BaseException) -> str:
    return one_line(next(iter(str(error).strip().splitlines()), type(error).__name__))
