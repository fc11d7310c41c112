"""Numbers, ordinals, money and percentages as words, from the Unicode CLDR's data on each language.

unicode-rbnf spells whole numbers, and Babel knows the separators and the names of currencies.
"""

from collections.abc import Sequence
from decimal import Decimal

import regex
from babel import Locale, UnknownLocaleError
from babel.numbers import get_currency_name, get_decimal_symbol, get_group_symbol
from babel.units import format_unit
from unicode_rbnf import RbnfEngine
from unicode_rbnf.engine import RbnfError

_CARDINAL = ("spellout-numbering", "spellout-cardinal", "spellout-cardinal-masculine")
_ORDINAL = ("spellout-ordinal-masculine", "spellout-ordinal", "spellout-ordinal-neuter")
_FEMININE_ORDINAL = ("spellout-ordinal-feminine", *_ORDINAL)
_YEAR = ("spellout-numbering-year",)

_ORDINALS_WITH_STOPS = ("cs", "da", "de", "fi", "hr", "hu", "nn", "no", "pl", "sk", "sl", "tr")
# The endings that make an ordinal of a number. The CLDR has only one of each language's.
_ORDINAL_ENDINGS = {
    "en": "st|nd|rd|th",
    "fr": "ers?|è?res?|i?èmes?|es?|nde?",
    "nl": "ste|de|e",
    "sv": ":[ae]",
    **dict.fromkeys(["ca", "es", "it", "pt"], r"\.?[ºª]"),
    **dict.fromkeys(["ru", "uk"], r"-\p{Cyrillic}{1,3}"),
    # A full stop after a small number, where the text goes on.
    **dict.fromkeys(_ORDINALS_WITH_STOPS, r"(?<!\d{3})\.(?= \w)"),
}
_FEMININE_ENDING = regex.compile(r"ª|res?$|я$")
_YEARS = range(1500, 2100)
_YEARS_IN_HUNDREDS = {"da", "de", "en", "fi", "nl", "nn", "no", "sv"}
_MOST_PLAIN_DIGITS = 6  # More, with no separators, are a code or a telephone number.
_MOST_DIGITS = 15
_OTHER_CODES = {"nb": "no", "tl": "fil"}

# A sign is said as the words that its currencies' names share: not "US dollars", but "dollars".
_CURRENCIES = {
    "$": ("USD", "CAD"),
    "€": ("EUR",),
    "£": ("GBP", "EGP"),
    "¥": ("JPY",),
    "₹": ("INR", "PKR"),
    "₽": ("RUB", "BYN"),
}
_SIGN = f"[{''.join(_CURRENCIES)}]"
_ENGLISH_SCALES = "thousand|million|billion|trillion"
_ENGLISH_HUNDREDTHS = {"$": ("cent", "cents"), "€": ("cent", "cents"), "£": ("penny", "pence")}


class Numbers:
    """Spells out the numbers of one language. `pattern` matches one, with its sign or its unit."""

    def __init__(self, engine: RbnfEngine, locale: Locale) -> None:
        self._engine = engine
        self._locale = locale
        self._language = engine.language.partition("_")[0]
        self._is_english = self._language == "en"
        group = regex.escape(regex.sub(r"\s", " ", get_group_symbol(locale)))
        whole = rf"(?P<whole>[1-9]\d{{0,2}}(?:{group}\d\d\d?)*{group}\d{{3}}(?!\d)|\d+)"
        fraction = rf"[.{get_decimal_symbol(locale)}](?P<fraction>\d+)"
        amount = rf"(?:(?<!\d[.,]){whole}{fraction}(?![.,]?\d)|{whole})"  # 1.2.3 has no fraction.
        scale = rf"(?: (?P<scale>{_ENGLISH_SCALES})\b)?" if self._is_english else ""
        minus = r"(?P<minus>(?<![^\s(])[-\N{MINUS SIGN}])?"
        forms = [
            rf"{minus}(?P<currency>{_SIGN}) ?{amount}{scale}",
            rf"{minus}{amount} ?(?:(?P<currency>{_SIGN})(?!\d)|(?P<percent>%))",
            rf"(?<!\d )(?P<percent>%){amount}",
            r"(?P<hours>[012]?\d):(?P<minutes>[0-5]\d)(?!:?\d)",
        ]
        if ending := _ORDINAL_ENDINGS.get(self._language):
            forms.append(rf"{whole}(?P<ordinal>{ending})(?!\w)")
        if self._is_english:
            forms.append(r"(?P<whole>\d{1,3}0)'?(?P<plural>s)\b")
        self.pattern = f"(?i:{'|'.join([*forms, minus + amount])})"
        self._expression = regex.compile(self.pattern)

    @classmethod
    def of(cls, language: str) -> "Numbers | None":
        """Return the numbers of a language such as `en` or `pt_BR`, or None if they are unknown."""
        base, underscore, region = language.partition("_")
        base = _OTHER_CODES.get(base, base)
        codes = [base + underscore + region, base]
        known = [code for code in codes if code in RbnfEngine.get_supported_languages()]
        if not known:
            return None
        for code in codes:
            try:
                return cls(RbnfEngine.for_language(known[0]), Locale.parse(code))
            except (UnknownLocaleError, ValueError):
                continue
        return None

    def words_at(self, text: str, position: int) -> str:
        """Return as words the number that `pattern` matches at a position in a text."""
        match = self._expression.match(text, position)
        assert match
        return self._words(match).replace("-", " ")

    def _words(self, match: regex.Match[str]) -> str:
        part = {name: text for name, text in match.groupdict().items() if text}
        if "hours" in part:
            return self._time(int(part["hours"]), int(part["minutes"]))
        digits = regex.sub(r"\D", "", part["whole"])
        if len(digits) > _MOST_DIGITS:
            return self._each_digit(digits + part.get("fraction", ""))
        if "ordinal" in part:
            is_feminine = _FEMININE_ENDING.search(part["ordinal"])
            return self._say(int(digits), _FEMININE_ORDINAL if is_feminine else _ORDINAL)
        if "plural" in part:
            return regex.sub("y$", "ie", self._bare_number(digits)) + "s"
        if part == {"whole": digits}:
            return self._bare_number(digits)

        whole, fraction = int(digits), part.get("fraction", "")
        if "currency" in part:
            words = self._money(whole, fraction, part["currency"], part.get("scale", ""))
        elif "percent" in part:
            phrase = format_unit(5, "concentr-percent", length="long", locale=self._locale)
            words = regex.sub(r"\d", f" {self._decimal(whole, fraction)} ", phrase)
        else:
            words = self._decimal(whole, fraction)
        minus = self._say(-1).removesuffix(self._say(1)).removesuffix("-1")
        return f"{minus} {words}" if "minus" in part else words

    def _bare_number(self, digits: str) -> str:
        number = int(digits)
        if len(digits) > min(len(str(number)), _MOST_PLAIN_DIGITS):
            return self._each_digit(digits)
        is_year = number in _YEARS and self._language in _YEARS_IN_HUNDREDS
        return self._say(number, _YEAR if is_year else ())

    def _decimal(self, whole: int, fraction: str) -> str:
        if not fraction:
            return self._say(whole)
        # Whatever stands between two digits is the word for the point.
        for rules in self._engine.rulesets:
            three, five = map(regex.escape, (self._say(3, [rules]), self._say(5, [rules])))
            example = self._say(Decimal("3.5"), [rules])
            if point := regex.fullmatch(rf"{three}(\D+){five}", example):
                return f"{self._say(whole)} {point[1]} {self._each_digit(fraction)}"
        return f"{self._say(whole)} {self._each_digit(fraction)}"

    def _money(self, whole: int, fraction: str, sign: str, scale: str) -> str:
        if scale or len(fraction) not in (0, 2):
            return f"{self._decimal(whole, fraction)} {scale} {self._currency(sign, 100)}"
        units = f"{self._say(whole)} {self._currency(sign, whole)}"
        hundredths = int(fraction or 0)
        if not hundredths:
            return units
        if not (self._is_english and sign in _ENGLISH_HUNDREDTHS):
            return f"{units} {self._say(hundredths)}"
        change = f"{self._say(hundredths)} {_ENGLISH_HUNDREDTHS[sign][hundredths > 1]}"
        return f"{units} {change}" if whole else change

    def _currency(self, sign: str, count: int) -> str:
        names = [get_currency_name(code, count, self._locale) for code in _CURRENCIES[sign]]
        first, *others = (regex.split(r"[\s-]", name) for name in names)
        if self._is_english:
            return str(first[-1])
        shared = [word for word in first if all(word in other for other in others)]
        return " ".join(shared or first)

    def _time(self, hours: int, minutes: int) -> str:
        if not minutes:
            return self._say(hours)
        zero = "oh" if self._is_english and minutes < 10 else ""
        return f"{self._say(hours)} {zero} {self._say(minutes)}"

    def _each_digit(self, digits: str) -> str:
        return " ".join(self._say(int(digit)) for digit in digits)

    def _say(self, number: int | Decimal, preferred: Sequence[str] = ()) -> str:
        """Spell a number by the first of some sets of rules that can, or else as a cardinal."""
        for rules in (*preferred, *_CARDINAL):
            try:
                if words := self._engine.format_number(number, ruleset_names=[rules]).text:
                    return words
            except (RbnfError, RecursionError):
                continue
        return str(number)
