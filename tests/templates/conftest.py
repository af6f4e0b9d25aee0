import pytest

from tests.templates import families


@pytest.fixture(params=families.NAMES)
def family(request):
    return request.param


@pytest.fixture
def tokenizer(family):
    return families.chat_tokenizer(family)
