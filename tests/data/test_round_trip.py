"""Random tables in random ordinary forms: the same arrays, or a refusal that names the remedy."""

import re

import numpy as np
import pytest
from data.samples import labels_of

from ntklab._util.checks import Refusal

COLUMNS = (
    lambda rng, n: rng.normal(size=n),
    lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-9, 9),
    lambda rng, n: rng.uniform(0, 9, n).round(1),
    lambda rng, n: rng.uniform(1, 900, n).round(3),
    lambda rng, n: rng.permutation(n) % 3,
    lambda rng, n: rng.integers(-50, 5000, n),
)
WORDS = (["cat", "dog"], ["thé", "café", "eau"], ["big cat", "dog, old"], ["M", "B"])


def random_table(rng):
    """The file's bytes, the keys that describe its form, its features and its labels."""

    def pick(*options):
        return options[rng.integers(len(options))]

    rows, words = rng.integers(8, 40), pick(*WORDS, None, None)
    features = [pick(*COLUMNS)(rng, rows).tolist() for _ in range(rng.integers(1, 6))]
    y = rng.permutation(np.resize(words, rows)) if words else pick(*COLUMNS)(rng, rows)
    separator, decimal = pick(",", ",", ";", "\t", " ", "   ", "|"), pick(".", ".", ",")
    quote_all, end = pick(False, False, True), pick("", "", separator)

    def line(cells):
        texts = [c if isinstance(c, str) else repr(c).replace(".", decimal) for c in cells]
        return (
            separator.join(f'"{t}"' if quote_all or separator[0] in t else t for t in texts) + end
        )

    count = len(features)
    names = pick(
        None,
        [f"x{i}" for i in range(count)] + ["y"],
        [f"größe {'abcde'[i]}" for i in range(count)] + ["kind"],
        [str(i) for i in range(count)] + ["label"],
        [str(400 + 10 * i) for i in range(count)] + ["species"],
    )
    cells = [list(row) for row in zip(*features, y.tolist(), strict=True)]
    if names and pick(False, True):
        names, cells = [pick("", "id"), *names], [[i, *row] for i, row in enumerate(cells)]
    above = pick([], [], [""], ["Measurements"], ["Pets, 2024", ""]) if names else []
    lines = [*above, *map(line, [names] if names else []), *map(line, cells)]
    if pick(False, True):
        lines.insert(len(lines) - rng.integers(4), "")
    newline, encoding = (
        pick("\n", "\r\n", "\r"),
        pick(*["utf-8"] * 3, "utf-8-sig", "cp1252", "utf-16"),
    )
    keys = {
        "encoding": encoding,
        "header": len(above) + 1 if names else 0,
        "separator": separator[0],
        "decimal": decimal,
        "target_column": names[-1] if names else count + 1,
        "keep": names[-count - 1 : -1] if names else [1],
    }
    content = (newline.join(lines) + pick(newline, "")).encode(encoding)
    return content, keys, np.array(features, float).T, y


@pytest.mark.parametrize("seed", range(50))
def test_a_table_is_read_back_once_the_keys_that_are_named_are_set(read, seed):
    content, true_keys, x, y = random_table(np.random.default_rng(seed))
    keys = {}
    while True:
        try:
            examples = read(content, **keys)
            break
        except Refusal as refusal:
            named = set(re.findall(r"data\.(\w+)", str(refusal))) & set(true_keys) - set(keys)
            assert named, f"with {keys} of {true_keys}: {refusal}"
            keys |= {key: true_keys[key] for key in named}
    np.testing.assert_array_equal(examples.x, x)
    np.testing.assert_array_equal(labels_of(examples) if examples.classes else examples.y[:, 0], y)
