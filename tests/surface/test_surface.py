"""A program written against a release keeps working. So a line of public.txt may grow, but never goes."""

import pytest

from tests.surface import listing


@pytest.fixture(scope="module")
def facts():
    return listing.facts()


def test_nothing_public_is_gone_or_changed(facts):
    assert sorted(listing.pinned() - facts) == [], "Put it back. For a new optional argument, edit the line instead."


def test_nothing_has_become_public_by_accident(facts):
    assert sorted(facts - listing.pinned()) == [], "Make it private, or run: python -m tests.surface.listing"
