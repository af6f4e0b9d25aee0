"""Read plain numbers exactly, and separate a value from its unit. The input is normalized text."""

import re
from fractions import Fraction

from rollbook.answers.notation import FUNCTIONS, MAX_ANSWER_LENGTH, WORD

_DECIMAL = r"(?:\d++\.?\d*|\.\d+)"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})| ?(?:\\times|\\cdot|\*|x) ?10 ?\^ ?\{{ ?([-+]?\d{{1,3}}) ?\}})?"
)
_FRACTION = re.compile(
    rf"(?:(\d+) ?(?=\\frac ?\{{\d+\}} ?\{{\d+\}})|(\d+) (?:and )?(?=\d+/\d+$))?"
    rf"(?:\\frac ?\{{ ?(-?{_DECIMAL}) ?\}} ?\{{ ?(-?{_DECIMAL}) ?\}}|({_DECIMAL}) ?/ ?(-?{_DECIMAL}))"
)
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ONE_TO_NINE = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{_ONE_TO_NINE}))?|{'|'.join(_SMALL.split())})\b"
SPELLED_NUMBER = rf"(?i:{_BELOW_100}(?: (?:{'|'.join(_SCALES)})\b(?:(?: and)? {_BELOW_100})?)*)"

# Each unit's spellings. Two answers differ if both name one of these, and not the same one.
_UNITS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm nanometer, "
    "in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb lbs pound, oz ounce, "
    "mL ml milliliter millilitre, L liter litre, gal gallon, ms millisecond, s sec second, min mins minute, "
    "h hr hrs hour, day, week, month, yr year, ° deg degree, rad radian, dollar USD, cent, euro EUR, mph, "
    "am AM a.m A.M, pm PM p.m P.M, J joule, kJ, eV, N newton, C coulomb, "
    "V volt, W watt, kW, K kelvin, Hz hertz, Pa, kPa, mol mole, A amp ampere, mA, T tesla, F farad, M molar"
)
_UNIT_NAMES = {name: names.split()[0] for names in _UNITS.split(", ") for name in names.split()}
_SYMBOL = "|".join(sorted(map(re.escape, _UNIT_NAMES), key=len, reverse=True))
KNOWN_UNIT = rf"(?:(?:{_SYMBOL})(?:(?<=[a-z]{{3}})s)?|{'|'.join(_SCALES)})(?![A-Za-z])"
_UNIT_START = re.compile(
    rf"(?<=[\d}})a-z])(?:°| ?(?=[^\W\d\x00-\x7f])| (?={KNOWN_UNIT}|{WORD}"
    rf"|(?:sq|kgs|[kKMGT]B|kWh|[A-Z]{{2,}}s)\b|\\mu [A-Za-z]|\\Omega|\\AA)"
    rf"|(?<=\d)(?=[A-Za-z]{{2}})(?={KNOWN_UNIT}|(?:st|nd|rd|th)$))"
)
_UNIT_TAIL = re.compile(r"(?:[^\W\d_]|[ ./°'-]|\^ ?\{-?\d\}|\\(?:cdot|mu|Omega|AA)\b)*+")
_CHANGES_THE_VALUE = re.compile(
    r"^(?:squared|cubed|factorial|thirds?|fourths?|fifths?|tenths?|hundredths?|thousandths?)$"
    r"|\b(?:not|or|plus|minus|half|root|wrong|incorrect|maybe)\b|n't"
)


def read_number(text: str) -> Fraction | None:
    """Parse an integer, a decimal, a number in scientific notation, a fraction or a number in English words."""
    # Normalizing can make an answer too long for Python's integers. A dotless i would pass for an i in a number's name.
    if len(text) > MAX_ANSWER_LENGTH or not text.isascii():
        return None
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?", "", text)
    if match := _SCIENTIFIC.fullmatch(text):
        return sign * Fraction(match[1]) * Fraction(10) ** int(match[2] or match[3] or 0)
    if match := _FRACTION.fullmatch(text):
        whole = int(match[1] or match[2] or 0)
        numerator, denominator = Fraction(match[3] or match[5]), Fraction(match[4] or match[6])
        return sign * (whole + numerator / denominator) if denominator else None
    if match := re.fullmatch(r"(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}", text):
        repeating = Fraction(int(match[3]), 10 ** len(match[3]) - 1) / 10 ** len(match[2])
        return sign * (Fraction(f"0{match[1]}.{match[2]}0") + repeating)
    if match := re.fullmatch(rf"(?i:(a|{_ONE_TO_NINE})[- ](half|third|quarter|fourth|fifth)s?)", text):
        return Fraction(sign * _NUMBER_WORDS.get(match[1].lower(), 1), _DENOMINATORS[match[2].lower()])
    if match := re.fullmatch(rf"(?i:(negative |minus )?)({SPELLED_NUMBER})", text):
        return Fraction((-sign if match[1] else sign) * _spelled_value(match[2]))
    return None


def is_quantity(text: str) -> bool:
    """Return whether the text is a plain number, with or without a unit."""
    return read_number(split_unit(text)[0]) is not None


def last_place(text: str) -> Fraction | None:
    """Return the place value of the last digit of a possibly rounded number, or None if it has no decimals."""
    match = _SCIENTIFIC.fullmatch(text.lstrip("+- "))
    if not match or match[0].isdigit():
        return None
    return Fraction(10) ** (int(match[2] or match[3] or 0) - len(match[1].partition(".")[2]))


def split_unit(text: str) -> tuple[str, str]:
    """Return the value and its unit, which may be empty. A percent sign and a number's base count as units."""
    if match := re.fullmatch(r"(.+?)%(?: [A-Za-z ]+)?", text):
        return (text, "") if _CHANGES_THE_VALUE.search(text) else (match[1], "%")
    if match := re.fullmatch(r"([\dA-F.]*\d[\dA-F.]*) ?_ ?\{? ?(\d+) ?\}?", text):
        return match[1], f"base {match[2]}"
    if read_number(text) is not None:
        return text, ""
    text = re.sub(rf" \( ?((?:{WORD}|{KNOWN_UNIT}|[A-Z]{{2,}}s)[^()]*)\)$", r" \1", text)  # 9 (apples)
    spelled = re.match(SPELLED_NUMBER, text)
    if not (match := _UNIT_START.search(text, spelled.end() if spelled else 0)):
        return text, ""
    value, unit = text[: match.start()], text[match.start() :].strip()
    has_variables = re.search(r"(?<![\\A-Za-z\d])[A-Za-z]|\d[a-df-z]", value) and read_number(value) is None
    is_a_variable_too = len(unit) == 1 and unit.isalpha() and re.search(r"[\d}] ?[-+]", value)
    is_an_argument = re.search(rf"\\(?:{FUNCTIONS})", value) and unit == "°" and "sqrt" not in value
    if (has_variables and unit != "°") or is_a_variable_too or is_an_argument:
        return text, ""
    if not _UNIT_TAIL.fullmatch(unit) or _CHANGES_THE_VALUE.search(unit):
        return text, ""
    scale, _, rest = unit.partition(" ")
    multiplier = _SCALES.get(scale.lower().removesuffix("s"))
    if multiplier and (number := read_number(value)) is not None:
        return str(number * multiplier), rest
    return value, unit


def units_conflict(first: str, second: str) -> bool:
    """Return whether both units are known and differ, as in `5 cm` and `5 m`. An unknown unit conflicts with none."""
    names = [_unit_name(unit) for unit in (first, second)]
    powers = [re.findall(r"\^ ?\{(\d)\}$", unit) for unit in (first, second)]
    return all(names) and (names[0] != names[1] or (all(powers) and powers[0] != powers[1]))


def _unit_name(unit: str) -> str | None:
    if unit == "%" or unit.startswith("base "):
        return unit
    match = re.match(rf"(?:square |cubic |sq\.? )?({KNOWN_UNIT}|°)", unit)
    if not match or re.search(r"/|\bper\b", unit) or match[1] == "mph":  # a rate has too many spellings to compare
        return None
    return _UNIT_NAMES.get(match[1]) or _UNIT_NAMES.get(match[1][:-1])


def _spelled_value(text: str) -> int:
    total = group = 0
    for word in re.findall("[a-z]+", text.lower()):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group += _NUMBER_WORDS.get(word, 0)
    return total + group
