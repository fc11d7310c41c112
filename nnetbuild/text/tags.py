"""What a transcriber writes that is not speech: [noise], <unk>, (laughs)."""

import regex

UNKNOWN_WORD = "<unk>"  # Speech whose words are not known.
NOISE_WORD = "[noise]"  # Any other sound.

_IN_BRACKETS = r"\[[^\[\]]{0,100}\]|<[^<>\s][^<>]{0,100}>|\{[^{}]{0,100}\}|\+\+\w+\+\+"
# Books have parentheses too, and those are read aloud. A note is outside any sentence, and is not
# one itself, or it names a sound.
_SOUNDS = "applause|breath|cough|inaudible|laugh|music|noise|pause|sigh|silence|unintelligible"
_NOTE = rf"(?<=^|[.?!] )\([^().?!]{{1,100}}\)(?=$| \p{{Lu}})|\((?i:{_SOUNDS})\w*\)"
TAG_PATTERN = f"{_IN_BRACKETS}|{_NOTE}"

_TAG = regex.compile(_IN_BRACKETS)
_SPEECH = regex.compile(r"^(unk|oov|spn)$|unknown|spoken noise|inaudible|unintelligible|foreign")
_NO_SOUND = regex.compile(r"^(|s|sil|sp|eps|i|b|u|br)$|silence|pause")  # Markup is among them.


def is_tag(word: str) -> bool:
    """Say whether a word is a tag, such as [laughter], which scoring leaves out."""
    return bool(_TAG.fullmatch(word))


def name_of(tag: str) -> str:
    """Return what a tag's spellings have in common: `noise`, for both [noise] and <NOISE>."""
    return " ".join(regex.findall(r"\p{L}+", tag.casefold()))


def meaning_of(tag: str) -> str | None:
    """Return the usual word for what a tag stands for, or None if that makes no sound."""
    name = name_of(tag)
    if _NO_SOUND.search(name):
        return None
    return UNKNOWN_WORD if _SPEECH.search(name) else NOISE_WORD
