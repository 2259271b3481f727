"""Ways in which a file's bytes go wrong."""

from hypothesis import settings
from hypothesis import strategies as st

many = settings(max_examples=300, deadline=None, derandomize=True, database=None)


@st.composite
def damaged(draw, content):
    """``content`` with a few bytes overwritten, inserted or removed, or with its end cut off."""
    result = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(result)))
        new = draw(st.binary(min_size=1, max_size=4))
        match draw(st.sampled_from(["overwrite", "overwrite", "insert", "remove", "cut"])):
            case "overwrite":
                result[start : start + len(new)] = new
            case "insert":
                result[start:start] = new
            case "remove":
                del result[start : start + len(new)]
            case "cut":
                del result[start:]
    return bytes(result)
