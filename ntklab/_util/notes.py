"""Notes: what a user should know about a result, such as a doubt, or why something is missing.

A note is data until it is shown. Code that must tell notes apart reads their `kind`, and never
their words. `note` fills in a note's text, and `str` prefixes the setting at which it holds.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

Setting = dict[str, Any]
"""A place in a run, with a coordinate for each of some dimensions: {"depth": 2}."""


@dataclass(frozen=True)
class Note:
    """One thing to tell the user.

    Attributes:
        kind: A short, fixed name for what it is about, such as "no_limit_twin".
        text: The sentence, with the values in it.
        values: The numbers and names that the sentence gives.
        where: The part of the run in which it holds. Empty if it holds everywhere.
        is_warning: Whether the user must read it before trusting the numbers.
    """

    kind: str
    text: str
    values: dict[str, Any] = field(default_factory=dict, hash=False)
    where: Setting = field(default_factory=dict, hash=False)
    is_warning: bool = False

    def at(self, where: Setting) -> "Note":
        """This note, for one part of a run."""
        return replace(self, where=where)

    def __str__(self) -> str:
        return f"At {setting_words(self.where)}: {self.text}" if self.where else self.text


def note(kind: str, wording: str, /, **values: Any) -> Note:
    """Make a note. `wording` is a format string, with a field for each of the `values`.

    >>> str(note("drift", "The kernel moves by {share:.0%}.", share=0.3).at({"width": 64}))
    'At width = 64: The kernel moves by 30%.'
    """
    return Note(kind, wording.format(**values), values)


def warning(kind: str, wording: str, /, **values: Any) -> Note:
    """Make a note that the user must read before trusting the numbers. Arguments as for `note`."""
    return replace(note(kind, wording, **values), is_warning=True)


def merged_over_widths(notes: Iterable[Note], opening: str = "At") -> list[str]:
    """Merge notes on a predicted curve that differ only in their width.

    Each kind and setting gets one sentence, with all its widths and the first note's figures. The
    words `opening` stand before those widths.
    """
    by_kind = defaultdict[tuple[str, str], dict[float, str]](dict)
    for each in notes:
        setting = setting_words({name: at for name, at in each.where.items() if name != "width"})
        by_kind[each.kind, setting].setdefault(each.where["width"], each.text)
    sentences = []
    for (_, setting), by_width in by_kind.items():
        width, text = next(iter(by_width.items()))
        if len(set(by_width.values())) > 1:
            text += f" (Those figures are for width {width:.0f}.)"
        place = f"{setting}, width " if setting else "width "
        place += ", ".join(f"{each:.0f}" for each in sorted(by_width))
        sentences.append(f"{opening} {place}: {text}")
    return sentences


def as_text(value: Any) -> str:
    """A config's value as text: "none" for None, text as it is, and anything else as JSON."""
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def value_words(value: Any) -> str:
    """A coordinate as a message or a table shows it."""
    return f"{value:.10g}" if isinstance(value, float) else as_text(value)


def setting_words(setting: Setting) -> str:
    """A setting as a message shows it, such as `depth = 2, relative_rate = 0.5`."""
    return ", ".join(f"{name} = {value_words(value)}" for name, value in setting.items())


def places_words(settings: Sequence[Setting], axes: Mapping[str, Sized]) -> str:
    """Some settings of a grid with these `axes`, without the axes on which they do not depend.

    >>> places_words([{"a": 1, "b": 1}, {"a": 1, "b": 2}], {"a": [1, 2], "b": [1, 2]})
    'a = 1'
    """

    def without(name: str, places: Iterable[Setting]) -> list[Setting]:
        rests = (tuple(item for item in each.items() if item[0] != name) for each in places)
        return list(map(dict, dict.fromkeys(rests)))

    for name in list(settings[0]):
        if len(fewer := without(name, settings)) * len(axes[name]) == len(settings):
            settings = fewer
    return "; ".join(map(setting_words, settings))


def percent(share: float, beside: float | None = None) -> str:
    """A share as a percentage, such as `4.5%`; or `over 1000%`.

    It has two digits, or as many as tell it from the share `beside`.
    """
    rounded = (float(f"{share:.{digits}g}") for digits in range(2, 7))
    shown = next((value for value in rounded if value != beside), share)
    return f"{100 * shown:g}%" if share <= 10 else "over 1000%"
