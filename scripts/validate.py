"""Measure the figures that docs/verify.md and docs/checks.md quote.

    python scripts/validate.py [reliability] [architectures] [networks]

The runs are kept under runs/validate, so an interrupted measurement resumes.
"""

import itertools
import sys
from collections import Counter

import ntklab
from ntklab import MLP, CurveConfig, Data, SweepConfig, Training
from ntklab.execution.progress import Progress
from ntklab.studies import driver


def run(name, config):
    """The run, without its plots."""
    with driver.completed(config, f"runs/validate/{name}", None, Progress()) as folder:
        return folder.assemble()[0]


def reliability():
    """The default sweep and its muP control, from 20 base seeds."""
    for regime in ("ntk", "mup"):
        model = MLP(parameterization=regime)
        verdicts = [
            ntklab.verify(run(f"{regime}-{seed}", SweepConfig(model=model, base_seed=seed)))
            for seed in range(20)
        ]
        claims = Counter(claim.status for verdict in verdicts for claim in verdict.claims)
        print(regime, Counter(verdict.verdict for verdict in verdicts), "claims:", claims)


def architectures():
    """Both regimes for relu and erf, depths 1 to 3, GD and SGD, and on digits."""
    cases = [*itertools.product(["sphere"], ["relu", "erf"], [1, 2, 3], [None, 1])]
    for source, activation, depth, batch in [*cases, ("digits", "relu", 2, None)]:
        for regime in ("ntk", "mup"):
            model = MLP(depth, activation, parameterization=regime)
            config = SweepConfig(
                model=model, data=Data(source), training=Training(batch_size=batch)
            )
            name = f"{source}-{activation}-{depth}-{'sgd' if batch else 'gd'}-{regime}"
            verdict = ntklab.verify(run(name, config))
            exponents = {claim.name: claim.exponent for claim in verdict.claims if not claim.layer}
            print(name, verdict.verdict, *(f"{k} {v:.2f}" for k, v in exponents.items()))


def networks():
    """Trained networks of width 10,000 at d = 30."""
    for degree, (samples, trials) in itertools.product(
        (1, 2), [((20, 50, 100), 20), ((200, 500), 4)]
    ):
        config = CurveConfig(
            samples=samples,
            trials=trials,
            widths=(10_000,),
            model=MLP(depth=1, w_std=1.5, b_std=0.0),
            data=Data(dim=30, powers=(0,) * degree + (1,)),
        )
        print(f"degree {degree}")
        print(ntklab.summarize(run(f"networks-{degree}-{trials}", config)).to_string(index=False))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reliability, architectures, networks)}
    for name in sys.argv[1:] or parts:
        parts[name]()
