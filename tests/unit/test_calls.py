"""A script's arguments are read and rebuilt, whatever holds them."""

import collections
import dataclasses
import types

import pytest
import torch
from transformers import BatchEncoding

from gradsnap.observe.calls import call_of, fingerprints, map_tensors


class Named(dict):
    def __init__(self, x, name):
        super().__init__(x=x)
        self.name = name


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Pair(list):
    def __init__(self, x, y):
        super().__init__([x, y])


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: Named(x, "kept"), lambda held: held.name == "kept" and held["x"]),
        (Attributes, lambda held: held.x),
        (Attributes, lambda held: held["x"]),
        (lambda x: Pair(x, "y"), lambda held: held[0]),
        (Record, lambda held: held.x),
        (collections.namedtuple("Batch", "x"), lambda held: held.x),
        (lambda x: collections.defaultdict(list, x=x), lambda held: held["new"] == [] and held["x"]),
        (lambda x: BatchEncoding({"data": x}), lambda held: held["data"]),
        (lambda x: types.MappingProxyType({"x": x}), lambda held: held["x"]),
    ],
)
def test_a_changed_container_keeps_its_kind_and_leaves_the_scripts_alone(make, read):
    own = make(torch.tensor(1))
    changed = map_tensors(own, lambda path, values: values + 1)
    assert (type(changed), read(changed), read(own)) == (type(own), 2, 1)


def test_the_samples_are_the_first_tensor_that_has_values_in_rows():
    images = torch.randn(3, 4, dtype=torch.complex64)
    call = call_of({0: torch.zeros(0, 4), 1: torch.eye(3).to_sparse(), 2: images})
    assert list(call) == ["2"]
    assert len(sorted(set(fingerprints(call)))) == 3
