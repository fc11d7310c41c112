import pytest

from tests.features.ivector.helpers import copy_speakers
from tests.support.ivectors import train_with_kaldi


@pytest.fixture(scope="session")
def kaldis_extractor(kaldi, an4, tmp_path_factory):
    """A small extractor that Kaldi trained. Tests must not change it."""
    data = copy_speakers(an4, tmp_path_factory.mktemp("data"), slice(2, None), 7)
    folder = tmp_path_factory.mktemp("extractor")
    return train_with_kaldi(kaldi, data, folder, num_gaussians=8, ivector_dim=22, num_rounds=2)


@pytest.fixture(scope="session")
def two_speakers(an4, tmp_path_factory):
    """A data directory with five utterances of each."""
    return copy_speakers(an4, tmp_path_factory.mktemp("data"), slice(2), 5)
