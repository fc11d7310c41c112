"""Configs and xconfigs read their descriptors with one tokeniser."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.config.descriptor_parser import parse_descriptor
from nnetbuild.config.descriptor_tokens import DescriptorTokens
from nnetbuild.errors import InputError
from nnetbuild.xconfig.descriptors import read_descriptor
from nnetbuild.xconfig.scope import Scope

FRAMES = st.integers(-3, 3)
NODES = st.sampled_from(["a", "b.relu"])
ONE_PART = st.recursive(
    NODES | st.builds("Switch({}, {})".format, NODES, NODES) | st.just("Const(-1.5, 2)"),
    lambda inner: st.one_of(
        st.builds("Sum({}, {})".format, inner, inner),
        st.builds("Failover({}, {})".format, inner, inner),
        st.builds("IfDefined({})".format, inner),
        st.builds("Offset({}, {})".format, inner, FRAMES),
        st.builds("Offset({}, {}, {})".format, inner, FRAMES, FRAMES),
        st.builds("Round({}, {})".format, inner, st.integers(1, 4)),
        st.builds("ReplaceIndex({}, {}, {})".format, inner, st.sampled_from("tx"), FRAMES),
        st.builds("Scale({}, {})".format, st.sampled_from(["-1", ".5", "2e1"]), inner),
    ),
    max_leaves=5,
)
DESCRIPTORS = ONE_PART | st.builds("Append({}, {})".format, ONE_PART, ONE_PART)


def tokens_of(text, *, shorthands=False):
    return list(iter(DescriptorTokens(text, shorthands=shorthands).take, ""))


def read_as_xconfig(text):
    return read_descriptor(text, Scope({"a": 2, "b.relu": 2}, {}))


def problem_of(read, text):
    """Return the message with which `read` refuses `text`, or None if it accepts it."""
    try:
        read(text)
    except InputError as error:
        return error.problem
    return None


@given(st.text("(),@[]-. \t1aé"), st.booleans())
def test_only_spaces_are_dropped(text, shorthands):
    joined = "".join(tokens_of(text, shorthands=shorthands))
    assert "".join(joined.split()) == "".join(text.split())


@given(DESCRIPTORS, st.data())
def test_both_kinds_of_file_read_a_descriptor_alike_however_it_is_spaced(text, data):
    spaces = st.text(" \t", max_size=2)
    spaced = "".join(data.draw(spaces) + token for token in tokens_of(text))
    expected = parse_descriptor(text)
    assert parse_descriptor(spaced) == expected
    assert parse_descriptor(read_as_xconfig(spaced).text) == expected


@given(DESCRIPTORS, st.data())
def test_both_kinds_of_file_refuse_a_descriptor_that_lacks_a_token(text, data):
    tokens = tokens_of(text)
    del tokens[data.draw(st.integers(0, len(tokens) - 1))]
    assert problem_of(parse_descriptor, " ".join(tokens))
    assert problem_of(read_as_xconfig, " ".join(tokens))


@given(DESCRIPTORS, st.sampled_from(["{})", "{}, a", "{} a", "Apend({})", "Sum(" * 101 + "{}"]))
def test_both_kinds_of_file_word_the_mistakes_that_they_share_alike(text, mistake):
    mistaken = mistake.format(text)
    problem = problem_of(parse_descriptor, mistaken)
    assert problem
    assert problem_of(read_as_xconfig, mistaken) == problem


def test_shorthands_are_tokens_only_in_an_xconfig():
    text = "Sum(a@-1,[ -2 ].relu@3)"
    assert "|".join(tokens_of(text)) == "Sum|(|a@-1|,|[|-2|].relu@3|)"
    assert "|".join(tokens_of(text, shorthands=True)) == "Sum|(|a|@|-1|,|[ -2 ].relu|@|3|)"


@pytest.mark.parametrize(
    ("text", "in_config", "in_xconfig"),
    [
        ("a@-1", "expected a node name or a descriptor, found 'a@-1'", None),
        (
            "Sum(a,",
            "expected a node name or a descriptor, found nothing",
            "expected a layer, an offset, [-1] or a descriptor, found nothing",
        ),
        (
            "Sum(a",
            "expected ')' in Sum(...), found the end of the descriptor",
            "expected ',' or ')' in Sum(...), found the end of the descriptor",
        ),
        (
            "Offset(a)",
            "expected ',' in Offset(...), found ')'",
            "Offset needs 2 arguments, but has 1",
        ),
    ],
)
def test_each_kind_of_file_says_what_it_expected(text, in_config, in_xconfig):
    assert problem_of(parse_descriptor, text) == in_config
    assert problem_of(read_as_xconfig, text) == in_xconfig
