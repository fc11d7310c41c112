"""What a command's MODEL argument stands for."""

from pathlib import Path

from nnetbuild.model_dir.directory import model_file_in


def network_named(name: str) -> str | Path:
    """Return the model in a directory or a zip. A file, a stream or a command stays as it is."""
    model = model_file_in(Path(name))
    return name if model == Path(name) else model
