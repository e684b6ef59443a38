"""A record behaves as the standard library's frozen dataclass does."""

import inspect
import pickle
from dataclasses import KW_ONLY, FrozenInstanceError, astuple, dataclass, field, replace
from functools import cached_property

import pytest

from anydnn.records import record

each_maker = pytest.mark.parametrize("frozen", [record, dataclass(frozen=True)])


@record
class Pair:
    left: int
    right: int = 2


def rich(frozen):
    @frozen
    class Rich:
        first: int
        notes: list = field(default_factory=list, compare=False, repr=False)
        _: KW_ONLY
        last: str = "z"

        def __post_init__(self):
            self.notes.append("made")

        @cached_property
        def doubled(self):
            return 2 * self.first

    return Rich


def test_it_has_the_same_signature_fields_and_text():
    own, standard = rich(record), rich(dataclass(frozen=True))
    assert str(inspect.signature(own)) == str(inspect.signature(standard))
    assert own.__match_args__ == standard.__match_args__
    for observe in (repr, hash, astuple, lambda x: x.doubled, lambda x: repr(replace(x, first=5))):
        assert observe(own(1, last="y")) == observe(standard(1, last="y"))


@each_maker
def test_equality_goes_by_class_and_compared_fields(frozen):
    none, other = (frozen(type(name, (), {})) for name in "AB")
    one, kind = frozen(type("One", (), {"__annotations__": {"x": int}})), rich(frozen)
    assert none() == none() != other()
    assert one(1) == one(1) != one(2)
    assert (hash(none()), hash(one(1))) == (hash(()), hash((1,)))
    assert kind(1, ["a"]) == kind(1, ["b"]) != kind(1, last="y")


@each_maker
def test_it_cannot_change(frozen):
    made = rich(frozen)(1)
    with pytest.raises(FrozenInstanceError):
        made.first = 2
    with pytest.raises(FrozenInstanceError):
        del made.first


@each_maker
def test_own_methods_stay_and_others_may_derive(frozen):
    @record
    class Base:
        x: int

        def __hash__(self):
            return 7

    @frozen
    class Derived(Base):
        y: int = 0

    assert (hash(Base(1)), astuple(Derived(1, 2))) == (7, (1, 2))
    assert Derived(1) != Base(1)


def test_it_survives_pickling():
    assert astuple(pickle.loads(pickle.dumps(Pair(1)))) == (1, 2)
