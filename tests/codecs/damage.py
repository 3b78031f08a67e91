"""Sound bytes with a few faults, which get much deeper into a parser than random bytes do."""

from hypothesis import strategies as st

# Besides any byte, the numbers at which sizes and offsets go wrong.
_PATCHES = st.binary(min_size=1, max_size=1) | st.sampled_from(
    [b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\0" * 8, b"\xff" * 8, b"\xff" * 7 + b"\x7f"]
)


@st.composite
def damaged(draw, sound):
    data = bytearray(sound)
    chance = draw(st.randoms(use_true_random=True))  # Hypothesis's own integers would favour the first few bytes.
    for patch in draw(st.lists(_PATCHES, min_size=1, max_size=3)):
        start = chance.randrange(0, len(sound), len(patch))
        data[start : start + len(patch)] = patch
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.1 else data)
