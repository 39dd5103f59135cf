"""Which data an experiment uses."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from ntklab import checks

Scaling = Literal["feature", "shared", "none"]


@dataclass(frozen=True)
class Data:
    """The source of the examples, and how many are used."""

    source: str = "sphere"
    """The word sphere or digits, or the path of a .csv, .tsv or .npz file."""
    train: int | None = None
    """Training examples. Omitted: 16 on the sphere, 64 digits, and up to 256 rows of a file."""
    test: int | None = None
    """Test examples. Omitted: 128 in a sweep, and 2000 in a learning curve on the sphere."""
    dim: int = 8
    """Sphere: the dimension of the inputs."""
    powers: tuple[float, ...] = (0.0, 0.5, 0.5)
    """Sphere: the target's mean square in degrees 0, 1, 2, ..."""
    noise_var: float = 0.0
    """Sphere: the variance of the noise on the training labels."""
    target_column: str | None = None
    """Tables: the name of the target. Omitted: the last column."""
    classes: bool = False
    """Files: the labels are classes, although they are numbers. Text labels always are."""
    scaling: Scaling | None = None
    """Standardize each feature by itself, all by one factor (for images), or nothing. Omitted:
    "shared" for digits and "feature" for files."""

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            object.__setattr__(self, "source", os.fspath(self.source))
        checks.check_fields(
            self,
            "data.",
            source=checks.text,
            train=checks.optional(checks.whole),
            test=checks.optional(checks.whole),
            dim=partial(checks.whole, least=2),
            powers=checks.each(checks.non_negative),
            noise_var=checks.non_negative,
            target_column=checks.optional(checks.text),
            classes=checks.flag,
            scaling=checks.optional(partial(checks.choice, options=get_args(Scaling))),
        )
        if not any(self.powers):
            raise ValueError("data.powers must hold a power above 0")
