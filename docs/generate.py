#!/usr/bin/env python3
"""Write components.md and settings.md from the code. With --check, only say if they are stale."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from nnetbuild.nnet.components.base import COMPONENT_TYPES
from nnetbuild.nnet.components.updatable import LearningOptions
from nnetbuild.recipe.settings import Recipe
from nnetbuild.settings import Setting, settings_of

NOTICE = "<!-- Written by docs/generate.py. Edit the code, not this page. -->"


def table(heading: str, settings: Iterable[Setting], *, dashed: bool) -> Iterator[str]:
    yield f"| {heading} | Meaning |\n|---|---|"
    for setting in settings:
        names = [setting.dashed if dashed else setting.name, *setting.rule.aliases]
        notes = ["**Required**" if setting.required else "", setting.description]
        if len(setting.rule.choices) > 1:
            notes.append(f"One of {', '.join(map(str, setting.rule.choices))}")
        yield f"| {', '.join(f'`{name}`' for name in names)} | {'. '.join(filter(None, notes))} |"
    yield ""


def components() -> Iterator[str]:
    common = settings_of(LearningOptions)
    yield f"# Components\n\n{NOTICE}\n\nEvery trained component takes these options.\n"
    yield from table("Option", common.values(), dashed=True)
    for name, cls in sorted(COMPONENT_TYPES.items()):
        yield f"## {name}\n\n{inspect.getdoc(cls)}\n"
        yield f"    component name=example type={name} {cls.examples[0]}\n"
        inherited = common if issubclass(cls.options_type, LearningOptions) else {}
        own = [s for s in settings_of(cls.options_type).values() if s.name not in inherited]
        own = [s for s in own if not re.fullmatch(r"component([3-9]|[0-9]{2})", s.name)]
        yield from table("Option", own, dashed=True)


def settings() -> Iterator[str]:
    yield f"# Settings\n\n{NOTICE}\n"
    yield (
        "These are the keys of a [recipe](recipes.md). A stage's own command takes its section's "
        "keys as flags, such as\n`nnetbuild train --learning-rate 0.001`. Those under `features` "
        "go in the file that `--fbank-config` or `--mfcc-config` names.\n"
    )
    keys = settings_of(Recipe).values()
    sections = [key for key in keys if dataclasses.is_dataclass(key.kind)]
    yield from table("Key", [key for key in keys if key not in sections], dashed=False)
    for section in sections:
        yield f"## {section.name}\n"
        yield from table("Key", settings_of(section.kind).values(), dashed=False)


def main() -> None:
    for page in (components, settings):
        path, text = Path(__file__).with_name(f"{page.__name__}.md"), "\n".join(page())
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run docs/generate.py")


if __name__ == "__main__":
    main()
