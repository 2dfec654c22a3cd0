"""What a person would take a short text to mean: a quantity, a few words, or a list of options."""

import re
import unicodedata
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS

SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(SMALL.split())}
NUMBER_WORDS |= {word: 20 + 10 * index for index, word in enumerate(TENS.split())}

# Spellings -> what the unit measures, and its size.
UNITS = {
    "square met(?:er|re)s?|sq\\.? ?m|m\\^?2": ("area", 1.0),
    "square (?:feet|foot)|sq\\.? ?ft|ft\\^?2": ("area", 0.3048**2),
    "cubic met(?:er|re)s?|m\\^?3": ("volume", 1.0),
    "millimet(?:er|re)s?|mm": ("length", 0.001),
    "centimet(?:er|re)s?|cm": ("length", 0.01),
    "kilomet(?:er|re)s?|km": ("length", 1000.0),
    "met(?:er|re)s?|m": ("length", 1.0),
    "feet|foot|ft": ("length", 0.3048),
    "inch(?:es)?|in(?! \\w)": ("length", 0.0254),
    "degrees?|deg|°": ("angle", 1.0),
    "percent|%": ("percentage", 1.0),
    "seconds?|sec|s": ("time", 1.0),
    "minutes?|min": ("time", 60.0),
    "kilograms?|kg": ("mass", 1.0),
    "grams?|g": ("mass", 0.001),
}

_DIGIT = "|".join(SMALL.split()[:10])
_BELOW_100 = rf"(?:(?:{'|'.join(TENS.split())})(?:[ -](?:{_DIGIT}))?|{'|'.join(SMALL.split())})\b"
_BELOW_1000 = rf"(?:(?:a|{_BELOW_100}) hundred(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_WHOLE = rf"(?:(?:a|{_BELOW_1000}) thousand(?:,? (?:and )?{_BELOW_1000})?|{_BELOW_1000})"
IN_WORDS = rf"\b(?:minus )?{_WHOLE}(?: point(?: (?:{_DIGIT})\b)+| and a half)?"
IN_DIGITS = r"(?:(?<!\w)[-+])?(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,2}\b)?"
QUANTITY = re.compile(rf"(?:(?P<digits>{IN_DIGITS})|(?P<words>{IN_WORDS}))(?: ?(?P<unit>{'|'.join(UNITS)})(?!\w))?")
DECIMAL_COMMA = re.compile(rf"-?(?:\d+,\d{{1,2}}|0,\d+|\d{{1,3}}(?:\.\d{{3}})+,\d+)(?: ?(?:{'|'.join(UNITS)}))?")

# A word, or a symbol that is not the punctuation of a sentence. A hyphen is one unless it joins or parts two words.
TOKEN = re.compile(r"""\d+\.\d+|\w+|[^\w\s.,!?;:'"‘’“”«»()\[\]*`/。、-]|(?<!\w)-(?=\w)""")  # noqa: RUF001
SAME_WORD = {"true": "yes", "false": "no"}

OPTION_A = re.compile(r"(?<!\S)\(?A[.):]\s")
# What parts the options in one text, from the surest down: lines, "A. left B. right", bars and semicolons.
SEPARATORS = (r"\n", r"[,;|]?\s+(?=\(?(?:[B-Z][.:]|[B-Zb-z]\))\s)", r"\|", r";")


def folded(text: str) -> str:
    """Without its case, and with one spelling of each accent, digit, minus sign and space."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    return " ".join(text.split())


# --- Quantities ---


@dataclass(frozen=True)
class Quantity:
    value: float
    unit: tuple[str, float] | None = None  # as in UNITS

    def in_unit_of(self, other: "Quantity") -> float | None:
        """None if the two measure different things. Where either has no unit, both are taken to have the same."""
        if not self.unit or not other.unit or self.unit == other.unit:
            return self.value
        if self.unit[0] != other.unit[0]:
            return None
        return self.value * self.unit[1] / other.unit[1]


def _value_of_words(text: str) -> float:
    whole, _, decimals = text.removesuffix(" and a half").partition(" point ")
    thousands = 0
    rest = 0
    for word in re.findall(r"[a-z]+", whole):
        if word == "thousand":
            thousands = 1000 * (rest or 1)
            rest = 0
        elif word == "hundred":
            rest = 100 * (rest or 1)
        else:
            rest += NUMBER_WORDS.get(word, 0)  # "a", "and" and "minus" add nothing
    digits = "".join(str(NUMBER_WORDS[word]) for word in decimals.split())
    if text.endswith("half"):
        digits = "5"
    value = float(f"{thousands + rest}.{digits}")
    return -value if text.startswith("minus") else value


def _quantity(match: re.Match[str] | None) -> Quantity | None:
    if not match:
        return None
    value = float(match["digits"].replace(",", "")) if match["digits"] else _value_of_words(match["words"])
    unit = next((unit for spellings, unit in UNITS.items() if re.fullmatch(spellings, match["unit"] or "")), None)
    return Quantity(value, unit) if abs(value) < float("inf") else None


def quantity(text: str) -> Quantity | None:
    """The whole text as a quantity: "3", "1,200", "2.5 m" or "twenty-five"."""
    return _quantity(QUANTITY.fullmatch(folded(text).removesuffix(".")))


def first_quantity(reply: str) -> Quantity | None:
    return _quantity(QUANTITY.search(folded(reply)))


def has_decimal_comma(text: str) -> bool:
    return DECIMAL_COMMA.fullmatch(folded(text)) is not None


# --- Words ---


def tokens(text: str) -> list[str]:
    """Its words and symbols, without a leading article. A text of punctuation alone stands as it is."""
    found = [SAME_WORD.get(token, token) for token in TOKEN.findall(folded(text))]
    if len(found) > 1 and found[0] in ("the", "a", "an") and len(found[1]) > 1:  # "A, B" and "A > B" have none
        del found[0]
    return found or folded(text).split()


def says(reply: str, answer: str) -> bool:
    """Whether the reply is this answer. After a yes or a no, it may go on to give its reason."""
    wanted = tokens(answer)
    if wanted in (["yes"], ["no"]):
        return tokens(re.split(r"[,.;:!\n]", reply.strip())[0]) == wanted
    return tokens(reply) == wanted


def is_same(one: str, other: str) -> bool:
    """Whether two texts are the same quantity, or else the same words."""
    first = quantity(one)
    second = quantity(other)
    if first and second:
        return first.in_unit_of(second) == second.value
    return tokens(one) == tokens(other)


# --- Options ---


def without_letters(options: list[str]) -> list[str]:
    """Options that were written as "A. left", "A) left" or "(a) left" lose their letters, which the prompt adds."""
    bare = []
    for letter, option in zip(LETTERS, options, strict=False):
        lettered = re.fullmatch(rf"(?is)\s*(?:\(?{letter}\)\s*|{letter}[.:]\s+|{letter}\.(?=\w\w))(.+)", option)
        if not lettered:
            return options
        bare.append(lettered[1])
    return bare


def split_options(text: str) -> list[str]:
    """The pieces of a text, by the first of SEPARATORS that parts it, or else by commas."""
    # Where a space follows some commas, those between digits belong to a number, as in "1,5 m, 2,5 m".
    comma = r"(?<!\d),|,(?!\d)" if ", " in text else r",(?!\d{3}\b)"
    for separator in (*SEPARATORS, comma):
        pieces = [piece.strip() for piece in re.split(separator, text) if piece.strip()]
        if len(pieces) > 1:
            return pieces
    return [text]


def options_in(question: str) -> tuple[str, ...]:
    """The options of a question that lists them itself, as in "Where? A. left B. right"."""
    start = OPTION_A.search(question)
    listed = split_options(question[start.start() :]) if start else []
    for count in range(len(listed), 1, -1):  # an instruction may follow them
        bare = without_letters(listed[:count])
        if bare != listed[:count]:
            return tuple(bare)
    return ()
