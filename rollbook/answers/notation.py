"""Rewrite an answer in one notation, whether it came as LaTeX, Markdown, Unicode or a spreadsheet cell."""

import functools
import itertools
import re
import unicodedata

MAX_ANSWER_LENGTH = 2000  # characters; this also bounds the time that the patterns below can take

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt"
# A word of prose, as opposed to a LaTeX command or a product of variables such as `mn` or `xyz`.
WORD = (
    r"(?<![\\A-Za-z_^{])(?:(?=[A-Za-z]*[aeiouAEIOU])(?!a[bc][cd]\b|[A-H]+\b)[A-Za-z]{3,}(?:'[a-z]+)?"
    r"|(?i:is|of|to|in|on|at|as|or|so|it|he|we|an|be|do|if|my|no|up|us|me|am|go|oh|ok|by(?= \w)|why|try)(?:'[a-z]+)?"
    r"|I(?:'[a-z]+|(?= [a-z]{2}))|[Aa](?= (?!is |or |and )[a-z]{3}))(?![A-Za-z])"
    r"|(?<![A-Za-z])[A-Za-z]*+[^\W\d\x00-\x7f][^\W\d]*"
)

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": r"\div ",
        "\N{SQUARE ROOT}": r"\sqrt ",
        "\N{CUBE ROOT}": r"\sqrt[3] ",
        "\N{CENT SIGN}": " cents",
        "\N{INFINITY}": r"\infty ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{ALMOST EQUAL TO}": r"\approx ",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{UNION}": r"\cup ",
        "\N{ELEMENT OF}": r"\in ",
        "\N{EMPTY SET}": r"\emptyset ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\N{IDEOGRAPHIC COMMA}": ",",
        "\N{ZERO WIDTH SPACE}": None,
        "\N{ZERO WIDTH NO-BREAK SPACE}": None,
    }
)
_DECORATION = re.compile("[\u2611\u2705\u2713\u2714\u2728\u27a1\u2b50\ufe0f\U0001f300-\U0001faff]")  # ticks and emoji
_ARGUMENT = r"(?:\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})"
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|bm|underline|boxed|fbox)"
    rf"\s*({_ARGUMENT})"
)
_UNIT_FRACTION = re.compile(r"\\frac\{\\(?:text|mathrm)\{ ?(\w+)\}\}\{\\(?:text|mathrm)\{ ?(\w+)\}(\^\d)?\}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,|\\ |'|_)(?=\d{3}(?!\d))", ""),  # 10,\!080
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"(?<=\d) ?-(?=[a-z]{3,}-[a-z]{3})", " "),  # 12-year-old
        (r"\\[hv]?phantom ?\{[^{}]*\}|\\(?:[lL]arge|LARGE|[hH]uge|small|pounds|euro|checkmark)(?![a-z])", ""),
        (r"^\s*(?:(?:US|[RAC])\\?\$|USD|EUR|GBP|INR|Rs\.?)\s*(?=\d)", ""),
        (r"(?<=\d) ?\^ ?\{ ?(st|nd|rd|th) ?\}", r"\1"),
        (r"(?<![^\s*])_([^\s_]+)_(?![^\s.,*])", r"\1"),  # Markdown italics
        (r"(?<=[\w)])\*\*(?=-?\d|\()|(?<=[\d)]) \*\* (?=\d)", "^"),
        (r"(?<!\\)\\[()\[\]]|\\?\$|\*\*|__|[`\"“”€£¥₹]|\\!", ""),
        (r"\\(?:left|right)(?:\.|(?![a-z]))|\\(?:[bB]igg?[lr]?|displaystyle|rm|bf|limits)(?![a-z])", ""),
        (r"(?<=[\w})])\s*(?:\n|\\q?quad)\s*(?=[A-Za-z](?:_\w|_\{\w+\})? ?=)", ", "),  # equations side by side
        (r"^\s*(?:(?i:(?:the )?solutions?(?: is| are)?:)|\\approx)", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~|\{\s*\}", " "),
        (r"\\(?:begin|end)\{(?:align|equation|gather)(?:ed|\*)?\}|&(?==)", ""),
        (r"\\(?:text)?color\{\w+\}", ""),
        (r"\\log ?_ ?(\d+)(?= )|\\log ?_ ?(\w)", r"\\log_{\1\2}"),
        (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
        (r"\\bar(?![a-z])", r"\\overline"),
        (r"\\tag\*?\{[^{}]*\}|\\(?:blacksquare|qed)(?![a-z])|(?:^|(?<=\.))\s*\\square\s*$", ""),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\([lg]e)(?:qslant|q)?(?![a-z])", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\neq(?![a-z])", r"\\ne "),
        (r"\\[lr]?vert(?![a-z])", "|"),
        (r"\\(?:varnothing|emptyset)|\\\{\s*\\\}", r"\\emptyset"),
        (r"(?<!\s)\s*+(?:\^\s*\\circ|\^\s*\{\s*\\circ\s*\}|\\degree)", "°"),
        (r"(?<!\s)\s*+(?:\\?%|\bper ?cent\b)", "%"),
        (r"\bnp\.|\bmath\.(?=[a-z])", ""),
        (rf"(?<![\\A-Za-z])({FUNCTIONS})(?= ?[({{_^]| \w(?![a-z]))", r"\\\1"),
        (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
        (r"(?<![\\A-Za-z])(?i:inf(?:inity)?)\b", r"\\infty"),
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt ?(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}"),
        (r"(\\sqrt\[\d\]) (\d+|[a-z])", r"\1{\2}"),
        (r"\\frac ?(\w|\\pi)", r"\\frac{\1}"),
        (rf"(\\frac ?{_ARGUMENT}) ?(\w|\\pi)", r"\1{\2}"),
        (r"\^ ?([-+]?\d+(?:\.\d+)?|-[a-z])", r"^{\1}"),
        (rf"\^ ?(\\frac{_ARGUMENT}{_ARGUMENT})", r"^{\1}"),
        (r"\^ ?\(([^()]*)\)", r"^{\1}"),
        (r"(?<=\d)\.(?=/)", ""),
        (r"\s+", " "),
    ]
]
_SEPARATED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)(?!,?\d)")


@functools.lru_cache(256)  # Each of a response's markers may lead to the same closing sentences.
def normalize(text: str) -> str:
    """Return the text without fonts, delimiters, currency signs, thousands separators and closing punctuation."""
    text = _from_decimal_comma(_from_unicode(text)).replace(r"\text{,}", ",")
    text = re.sub(r"^\W{0,4}\\begin\{cases\}([^&]*)\\end\{cases\}\W{0,4}$", _as_list, text)
    if "\\begin" not in text:
        text = re.sub(r"\\\\(?=[A-Za-z])", r"\\", text)  # escaped twice, as in JSON
    text = re.sub(r"\*\*(?=\S)([^*]*[^*\s])\*\*(?![\d(])", r"\1", text)
    text = _UNIT_FRACTION.sub(r" \1/\2\3", text)
    for _ in range(3):  # fonts may be nested
        text = _FONT.sub(_without_font, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SEPARATED_DIGITS.sub(_without_separators, text)
    return re.sub(r"^\*(.+)\*$|^'(.+?)'?$", r"\1\2", text.rstrip(" .,;:").lstrip(" ,;:"))


def compact(text: str) -> str:
    """Remove from normalized text the spaces that carry no meaning, and the commas between equations."""
    return re.sub(r"(?<!\d) | (?!\d)|,(?= ?[A-Za-z](?:_\w|_\{\w+\})? ?=)", "", text)


def has_words(text: str) -> bool:
    return bool(re.search(WORD, text))


def bracket_depths(text: str) -> list[int]:
    """Return the nesting depth at the start of the text, and after each of its brackets."""
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[()\[\]{}]", text))
    return list(itertools.accumulate(steps, initial=0))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at separators outside brackets. The parts are at even indices, and the separators at odd ones."""
    pieces, depth, start = [], 0, 0
    for match in re.finditer(rf"(\\begin|\\langle|[(\[{{])|(\\end|\\rangle|[)\]}}])|{separator}", text):
        depth += bool(match[1]) - bool(match[2])
        if depth == 0 and not match[1] and not match[2]:
            pieces += [text[start : match.start()].strip(), match[0].strip()]
            start = match.end()
    return [*pieces, text[start:].strip()]


def _from_unicode(text: str) -> str:
    if text.isascii():
        return text
    # NFKC alone would turn 2³ into 23, and 1½ into 11/2.
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub(r" ?\N{EM DASH} ?(?=[A-Za-z]{3})", " - ", _DECORATION.sub("", text))
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text.replace("º", "°"))
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    return re.sub("[\u03b1-\u03c9]", _greek_command, text)


def _from_decimal_comma(text: str) -> str:
    """Rewrite `1.234.567`, `1 234,5` and `1,5E-03`. A bare `1,5` stays, because it may be a list."""
    grouped = r"[1-9]\d{0,2}(?:(?:\.\d{3}){2,}(?:,\d+)?|(?:[. ]\d{3})+,\d\d?)"
    match = re.fullmatch(rf"(-?(?:{grouped}|\d+,\d+(?=E)|\d+,\d\d?(?= ?[%€])))(E[-+]?\d+| ?[%€])?", text.strip())
    return re.sub("[. ]", "", match[1]).replace(",", ".") + (match[2] or "") if match else text


def _as_list(system: re.Match[str]) -> str:
    return ", ".join(row.strip(" ,") for row in system[1].split("\\\\") if row.strip())


def _greek_command(letter: re.Match[str]) -> str:
    return "\\" + unicodedata.name(letter[0]).split()[-1].lower().replace("lamda", "lambda") + " "


def _without_font(match: re.Match[str]) -> str:
    is_script = match.string.endswith(("_", "^"), 0, match.start())
    is_whole_argument = match.string.endswith("{", 0, match.start())
    return match[1] if is_script else match[1][1:-1].strip() if is_whole_argument else f" {match[1][1:-1]} "


def _without_separators(match: re.Match[str]) -> str:
    """Remove a number's thousands separators, unless it is a pair like `(12,102)` or begins a mixed number."""
    mixed = re.compile(r"\d+ ([1-9]\d\d)/(\d{3,9})").match(match.string, match.start())
    if mixed and int(mixed[1]) < int(mixed[2]):  # 3 127/128
        return match[0]
    before = match.string[: match.start()]
    is_in_brackets = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
    # A space after the commas between its items, or a word after the number, shows what the other commas are.
    is_spaced = before.endswith(", ") or re.match(r", | [a-z]{2}", match.string[match.end() :])
    return match[0] if is_in_brackets and not is_spaced else re.sub("[, ]", "", match[0])
