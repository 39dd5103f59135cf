"""Define each term of a report where the page first uses it."""

import re

from markupsafe import Markup

from ntklab.config.variables import VARIABLES, meaning_of

# Each term, with a pattern for its uses and its meaning.
TERMS = {
    "MLP": (r"MLP", "A network of fully connected layers. Its depth counts the hidden ones"),
    "Width": (r"widths?", "The number of units in each hidden layer, m"),
    "Sphere": (
        r"sphere",
        "A task whose inputs are random points on a sphere in d dimensions. Its target is a random "
        "polynomial, and the power in a degree is the mean square of that degree’s part",
    ),
    "ntk": (r"(?-i:ntk)", "The scaling with the width under which wide networks become lazy"),
    "muP": (r"mup", "A scaling with the width under which networks learn features at any width"),
    "Lazy": (r"lazy", "{lazy}"),
    "Kernel, NTK": (
        r"kernel|(?-i:NTK)",
        "The neural tangent kernel, ∇f(x) · ∇f(x′): how a step on one example moves the output on "
        "another. The empirical one is a network’s own, and the analytic one is its limit",
    ),
    "Features": (r"learns? features|the features", "What the hidden layers compute"),
    "Drift": (r"drifts?", "How far the kernel has moved, as a share of its initial size"),
    "Linearization": (
        r"lineari[sz]ation",
        "The network’s first-order expansion in its weights, about their initial values",
    ),
    "Linear twin": (
        r"linear twins?|its twin|near twin|linear_test_error",
        "The network’s linearization, trained by itself on the same batches",
    ),
    "Limit twin": (
        r"limit twins?|the limit|limit_\w+",
        "The same training under the analytic NTK{limit}",
    ),
    "Gap": (
        r"gap to the (?:linear|limit)",
        "The root mean square distance between the network’s outputs and a twin’s, on the test set",
    ),
    "Output scale": (
        r"output scale|(?<!inputs' )scales?",
        "A factor α on the change of the outputs",
    ),
    "Seed": (r"seeds?", "One random draw of the initial weights and of the batches"),
    "Cell": (r"cells?", "One unit of the run, such as one width and seed"),
    "Setting": (r"settings?", "One combination of the values that the run varies besides the size"),
    "Exponent": (
        r"exponents?|goes as",
        "The fitted slope on logarithmic axes. Brackets hold its 95% interval over the seeds",
    ),
    "Claim": (
        r"claims?",
        "An exponent that lazy training predicts. It is supported if the fit is in the tolerated "
        "range with a narrow interval, and refuted if its whole interval is outside",
    ),
    "Catapult": (
        r"catapult",
        "A network that converges at a learning rate at which its linear twin diverges",
    ),
    "Rich": (
        r"rich",
        "Not lazy: the kernel moves by over a fifth of its size, or the linear twin misses over a "
        "tenth of the function’s change",
    ),
    "Kernel regression": (
        r"kernel regression",
        "Where the training of an infinitely wide, lazy network ends. Its column is “kernel”",
    ),
    "Ridge": (
        r"ridge",
        "A penalty on the weights’ change, which is added to the kernel’s diagonal",
    ),
    "Theory": (
        r"theory",
        "The error that the kernel’s eigenvalues predict without training, as a mean over training "
        "sets",
    ),
    "Extrapolation": (
        r"extrapolated",
        "The means over seeds at the widest widths m, fitted by a + b / m and taken further. For "
        "muP that gives the networks’ own limit",
    ),
    "Trial": (r"trials?", "One random training set, which all the learners share"),
    "Samples": (r"samples", "The number of training examples, P"),
    "Spectrum": (r"spectrum", "The kernel’s eigenvalues. Modes with large ones are learned first"),
    "Coordinate check": (
        r"coordinate check",
        "How far each layer’s values change in training, against the width",
    ),
    "Regime": (r"regime map", "Whether most seeds are lazy, rich, a catapult, or diverge"),
    "ratio_to_theory": (
        r"ratio_to_theory",
        "The measured test error over the predicted one. One training set scatters about 1",
    ),
}
LAZY_SWEEP = (
    "The kernel and the features move ever less as the network grows, so that it trains like a "
    "linear model"
)
LAZY_NETWORK = "The network trains like a linear model: its kernel and its features hardly move"
MUP_LIMIT = ". Under muP that is only a yardstick, and not the network’s limit"


class Glossary:
    """The terms that one page has not defined yet.

    Args:
        kind: The kind of the run, such as "sweep" or "watch".
        has_trend: Whether laziness is a trend over sizes, and not a property of one network.
        learns_features: Whether the run has networks under muP.
    """

    def __init__(self, kind: str, has_trend: bool, learns_features: bool) -> None:
        lazy = LAZY_SWEEP if has_trend else LAZY_NETWORK
        words = {"lazy": lazy, "limit": MUP_LIMIT if learns_features else " of infinite width"}
        self.left = {term: (uses, text.format(**words)) for term, (uses, text) in TERMS.items()}
        # A variable's name is a term too, unless it is an ordinary word.
        for name in VARIABLES:
            if "_" in name or name in ("sharpness", "alignment", "diverged"):
                self.left[name] = name, meaning_of(name, kind)

    def new_in(self, html: str) -> dict[str, str]:
        """The meanings of the terms that this HTML uses first, and of those that they use."""
        text, found = Markup(html).striptags(), {}
        while places := {
            term: match.start()
            for term, (uses, _) in self.left.items()
            if (match := re.search(rf"\b(?:{uses})\b", text, re.IGNORECASE))
        }:
            term = min(places, key=places.__getitem__)
            found[term] = self.left.pop(term)[1]
            text += f" {found[term]}."
        return found
