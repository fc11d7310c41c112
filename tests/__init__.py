import pytest

# Before any of it is imported, so that a failed assertion there shows its values.
pytest.register_assert_rewrite("tests.support")
