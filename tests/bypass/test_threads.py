"""Sharing work among torch's threads."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.bypass import threads
from nnetbuild.bypass.threads import share_out
from tests.support.threads import on_threads

needs_openmp = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")


def parts_of(size, least):
    parts = []
    share_out(lambda start, stop: parts.append(range(start, stop)), size, least)
    return sorted(parts, key=lambda part: part.start)


@given(st.integers(0, 50), st.integers(0, 20), st.integers(1, 4))
def test_the_parts_cover_all_once(size, least, count):
    with on_threads(count):
        parts = parts_of(size, least)
    assert [item for part in parts for item in part] == list(range(size))
    assert len(parts) <= count
    assert len(parts) == 1 or min(map(len, parts)) >= least


@needs_openmp
@pytest.mark.parametrize("is_the_callers", [True, False])
def test_an_error_on_either_thread_reaches_the_caller(is_the_callers):
    caller = threading.get_ident()
    both_have_begun = threading.Barrier(2, timeout=60)

    def work(start, stop):
        both_have_begun.wait()
        if (threading.get_ident() == caller) == is_the_callers:
            raise KeyboardInterrupt

    with on_threads(2):
        with pytest.raises(KeyboardInterrupt):
            share_out(work, 2, least=1)
        assert parts_of(2, least=1) == [range(1), range(1, 2)]


def test_without_openmp_the_caller_does_all(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", object)
    with on_threads(2):
        assert parts_of(8, least=1) == [range(8)]
