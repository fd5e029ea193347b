"""The flags that users raise about their rows, and the warnings that a large share gives."""

NOTABLE, CLEAR = 0.05, 3.0  # a flag is a warning from this share, and this many deviations
WARNINGS = {
    "outside": "of the rows are outside the domain: check the list.",
    "clipped": "of the values were clipped: check the range.",
    "missing": "of the rows have no usable value, and count toward the frequencies only.",
}
