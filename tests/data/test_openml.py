"""openml:NAME, with scikit-learn's download replaced. No test contacts OpenML."""

from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
from data.samples import LABELS, X, assert_pets
from scipy import sparse
from sklearn.utils import Bunch

import ntklab
from ntklab import Data
from ntklab._util.checks import Refusal
from ntklab.data.sources import read_examples

FRAME = pd.DataFrame(X, columns=["a", "b"])
KINDS = pd.Series(LABELS, dtype="category", name="kind")


@pytest.fixture(autouse=True)
def fetch(monkeypatch):
    monkeypatch.setattr("sklearn.datasets.fetch_openml", mock := Mock())
    mock.return_value = Bunch(data=FRAME, target=KINDS)
    return mock


@pytest.mark.parametrize(("name", "asked"), [("pets", {"name": "pets"}), ("61", {"data_id": 61})])
def test_one_call_fetches_by_name_or_number(fetch, name, asked):
    assert_pets(read_examples(Data(f"openml:{name}")))
    fetch.assert_called_once_with(**asked)


@pytest.mark.parametrize("name", ["mnist_784", "Fashion-MNIST"])
def test_mnist_is_images_in_classes_with_one_shared_scale(fetch, name):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 784)) * (np.arange(784) > 27)
    fetch.return_value = Bunch(
        data=pd.DataFrame(pixels, columns=[f"pixel{i + 1}" for i in range(784)]),
        target=pd.Series(list("0123") * 5, dtype="category", name="class"),
    )
    task = ntklab.load_task(Data(f"openml:{name}"))
    assert task.classes == tuple("0123") and "one shared factor" in task.description
    assert task.shaped(task.x, as_images=True).shape == (16, 28, 28, 1)


def test_a_numeric_target_is_regression(fetch):
    fetch.return_value.target = pd.Series(np.arange(12) / 7, name="mass")
    np.testing.assert_array_equal(read_examples(Data("openml:pets")).y[:, 0], np.arange(12) / 7)


def test_the_keys_for_columns_apply(fetch):
    fetch.return_value.data = FRAME.assign(coat=pd.Categorical(["long", "short"] * 6))
    with pytest.raises(Refusal, match=r"column 'coat'.*data\.categorical"):
        read_examples(Data("openml:pets"))
    assert_pets(read_examples(Data("openml:pets", drop=["coat"])))
    examples = read_examples(Data("openml:pets", target_column="a", categorical=["*"]))
    assert examples.x.shape == (12, 5) and list(examples.y[:, 0]) == list(X[:, 0])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"target": KINDS.mask(KINDS.index == 3)}, "row 4, column 'kind'.*missing"),
        ({"data": FRAME.mask(X[2, 1] == X)}, "row 3, column 'b'.*missing"),
        ({"target": None}, "no single target"),
        ({"target": FRAME}, "no single target"),
        ({"data": sparse.csr_matrix(X)}, "sparse"),
    ],
)
def test_what_cannot_be_used_is_refused(fetch, parts, message):
    fetch.return_value.update(parts)
    with pytest.raises(Refusal, match=message):
        read_examples(Data("openml:pets"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (URLError("Temporary failure in name resolution"), "needs a network connection"),
        (TimeoutError(), "needs a network connection"),
        (ValueError("No active dataset pets found."), "cannot give 'pets': No active"),
    ],
)
def test_a_failed_download_says_why(fetch, error, message):
    fetch.side_effect = error
    with pytest.raises(Refusal, match=message):
        ntklab.load_task(Data("openml:pets"))
