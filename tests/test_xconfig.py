import json
import re

import pytest

from nnetbuild.config.lines import parse_lines
from nnetbuild.io.text import Place, read_lines
from nnetbuild.xconfig.expansion import expand, is_xconfig

_TOKEN = re.compile(r"[(),]|[^\s(),]+")


def lines_of(text, **variables):
    rows = enumerate(text.splitlines(), 1)
    return parse_lines(((Place("net.xconfig", number), row) for number, row in rows), variables)


def token_value(token):
    try:
        return float(f"{float(token):.10g}")
    except ValueError:
        return token


def meaning(lines):
    """The lines by keyword and name, without their order, spacing or spelling of numbers."""
    found = {
        (line.keyword, line.values["name"]): {
            key: [token_value(token) for token in _TOKEN.findall(text)]
            for key, text in line.values.items()
        }
        for line in lines
    }
    assert len(found) == len(lines)
    return found


def test_published_recipes_expand_as_in_kaldi(shared):
    folders = sorted(path.parent for path in shared.glob("conformance/xconfig/*/network.xconfig"))
    assert len(folders) == 185
    for folder in folders:
        source = parse_lines(read_lines(folder / "network.xconfig"), {})
        expected = parse_lines(read_lines(folder / "final.config"), {})
        assert is_xconfig(source)
        assert not is_xconfig(expected)
        expansion = expand(source)
        assert meaning(expansion.lines) == meaning(expected), folder.name
        written = lines_of(expansion.text())
        assert [line.values for line in written] == [line.values for line in expansion.lines]

        facts = json.loads((folder / "expected.json").read_text())
        assert sorted(expansion.files) == sorted(facts.get("matrices_written_by_xconfig", []))
        shapes = {name: list(matrix.shape) for name, matrix in expansion.files.items()}
        shapes |= {k: [t.output_dim, t.input_dim + 1] for k, t in expansion.transforms.items()}
        assert shapes == facts["matrices"], folder.name
