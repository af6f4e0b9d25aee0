"""Parses CSV and TSV as people save them: any common delimiter, titles above the header, and decimal commas."""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TextIO

from rollbook.data import MAX_ROW_CHARACTERS, BadLine, Row

log = logging.getLogger(__name__)

MAX_TITLE_LINES = 30

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # Excel's way to name the delimiter
_QUOTED_CELL = re.compile(r'(?<![^\t])"[^"]*(?:""[^"]*)*"(?![^\t\r\n])')
_NUMBER = re.compile(
    r"""
    (?P<before> [-+\u2212$€£\s]* )
    (?P<whole> \d+ | [1-9]\d{0,2} (?: [.\ \u00a0\u202f'] \d{3} )+ )
    (?: , (?P<fraction> \d+ ) )?
    (?P<after> (?: [eE] [-+]? \d+ )? (?: \s* (?: [%$€£°] | [^\W\d_] ) [^,.;\d]*+ \d? )? \s* )
    """,
    re.VERBOSE,
)
# `(1,500)` is not among these, since it is far more often a pair.
_ACCOUNTING_NEGATIVE = re.compile(r"\((\d+(?:\.\d+)?|[1-9]\d{0,2}(?:,\d{3})+\.\d\d)\)|(\d+(?:[.,]\d+)*)-")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header_line: int  # Lines count from 1. Those above the header are titles, empty, or `sep=`.
    has_title: bool = False
    quoted: bool = True  # False means that quotes are literal text.
    strips_spaces: bool = False


class _ParsedRow(NamedTuple):
    line: int
    cells: list[str]
    raw_lines: list[str]


class _HeaderCandidate(NamedTuple):
    """One of the first non-empty lines of a file, split at its most frequent delimiter."""

    line: int
    text: str
    delimiter: str
    names: list[str]


def parse(file: TextIO, header_names: Collection[str], strip_spaces: bool) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line number. `header_names` are lower-case column names that mark a line as the header.

    With `strip_spaces`, the spaces after a comma or a semicolon are not part of the next cell.
    """
    dialect = detect_dialect(file, header_names)
    if dialect.has_title:
        log.info("%s: the header is on line %d, and the title above it is skipped.", file.name, dialect.header_line)
    if dialect.delimiter == "\t":
        dialect = replace(dialect, quoted=_tsv_uses_quoting(file, dialect))
    else:
        dialect = replace(dialect, strips_spaces=strip_spaces)
    rows = _parse_rows(file, dialect)
    if header := next(rows, None):
        for row in rows:
            if len(row.cells) == 1 or row.cells != header.cells:  # Concatenated files repeat their header.
                yield row.line, dict(zip(header.cells, row.cells, strict=True))


def detect_dialect(file: TextIO, header_names: Collection[str]) -> Dialect:
    """Detect the delimiter and the header line from the beginning of a file that has just been opened."""
    csv.field_size_limit(2**31 - 1)  # `_parse_rows` limits the size of the whole row instead.
    lines = []
    for text in itertools.islice(iter(lambda: file.readline(2**16), ""), MAX_TITLE_LINES + 4):
        lines.append(text.rstrip("\r\n"))
        if not text.endswith(("\r", "\n")):  # This is the last line, or the beginning of a very long one.
            break
    delimiters = "\t,;" if file.name.lower().endswith((".tsv", ".tsv.gz")) else ",;\t"  # The first one wins a tie.
    if lines and (separator := _SEPARATOR_LINE.fullmatch(lines[0])):
        delimiters, lines[0] = separator[1], ""
    candidates = []
    for line, text in enumerate(lines, 1):
        delimiter = max(delimiters, key=re.sub('"[^"]*"', "", text).count)
        cells = [cell.strip(' "') for cell in next(csv.reader([text], delimiter=delimiter))]
        if any(cells):
            candidates.append(_HeaderCandidate(line, text, delimiter, [cell for cell in cells if cell]))
    if not candidates:
        return Dialect(delimiters[0], len(lines) + 1)
    index = _header_index(candidates, header_names)
    return Dialect(candidates[index].delimiter, candidates[index].line, has_title=index > 0)


def _header_index(candidates: list[_HeaderCandidate], header_names: Collection[str]) -> int:
    """Return which candidate is the header. Lines that could be data rows are never taken for titles."""
    open_quotes = (index + 1 for index, candidate in enumerate(candidates) if candidate.text.count('"') % 2)
    end = next(open_quotes, None)  # The lines after an open quote may be inside a cell.
    for index, candidate in enumerate(candidates[:end]):
        if known_names := sum(name.casefold() in header_names for name in candidate.names):
            follows_empty_line = index and candidates[index - 1].line < candidate.line - 1
            above = [other for other in candidates[:index] if other.delimiter == candidate.delimiter]
            is_widest = all(len(other.names) < len(candidate.names) for other in above)
            if known_names > 1 or follows_empty_line or is_widest:
                return index
            break
    for index, candidate in enumerate(candidates[:end]):
        if len(candidate.names) > 1:  # The lines above have one cell. They are titles, unless the table has one column.
            below = candidates[index + 1 : index + 4]
            return index if below and all(candidate.delimiter in other.text for other in below) else 0
    return 0


def _tsv_uses_quoting(file: TextIO, dialect: Dialect) -> bool:
    """Return whether a TSV file quotes its cells like CSV, as spreadsheets and pandas do, or has literal quotes.

    The whole file is parsed both ways, because a stray quote can join rows without causing a syntax error.
    """
    plain_error = quoted_error = None
    try:
        for _ in _parse_rows(file, replace(dialect, quoted=False)):
            pass
    except BadLine as error:
        plain_error = error
    has_bare_quote = has_doubled_quote = has_multiline_cell = False
    joined_line = None  # the first row that spans several lines, each of which would be a whole row by itself
    try:
        for row in _parse_rows(file, dialect):
            if '"' in (text := "".join(row.raw_lines)):
                has_bare_quote |= '"' in _QUOTED_CELL.sub("", text)  # A writer that quotes would have quoted it.
                has_doubled_quote |= any('""' in cell[1:-1] for cell in _QUOTED_CELL.findall(text))
                if len(row.raw_lines) > 1 and _are_whole_rows(row.raw_lines, len(row.cells)):
                    joined_line = joined_line or row.line
                elif len(row.raw_lines) > 1:
                    has_multiline_cell = True
    except BadLine as error:
        quoted_error = error

    if plain_error and quoted_error:
        raise max(quoted_error, plain_error, key=lambda error: error.line)
    if plain_error and joined_line and not (has_doubled_quote or has_multiline_cell):
        raise plain_error  # Parsing with quotes succeeds only because it joins rows.
    if plain_error:
        return True
    if quoted_error or has_bare_quote:
        return False
    if joined_line and has_doubled_quote:
        ambiguity = "the quote here either opens a cell of several lines or is part of the text"
        raise BadLine(joined_line, f"{ambiguity}. Save the file as JSON Lines")
    if joined_line and not has_multiline_cell:
        log.info("%s: every line is a whole row, so the quote on line %d is read as text.", file.name, joined_line)
        return False
    return True


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Return whether each line has `width` cells. A line that begins with a tab is indented text, and not a row."""
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines if line.strip())


def _parse_rows(file: TextIO, dialect: Dialect) -> Iterator[_ParsedRow]:
    """Yield the header and then every row that is not empty, each with as many cells as the header."""
    line, row_characters, width = dialect.header_line, 0, 0
    raw_lines: list[str] = []

    def read_lines() -> Iterator[str]:
        nonlocal row_characters
        while text := file.readline(MAX_ROW_CHARACTERS + 1):
            row_characters += len(text)
            if row_characters > MAX_ROW_CHARACTERS:
                raise BadLine(line, f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")
            raw_lines.append(text)
            yield text

    file.seek(0)
    for _ in range(dialect.header_line - 1):
        file.readline()
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        read_lines(), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.strips_spaces, strict=True
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if not width:
                    _check_header(line, cells)
                    width = len(cells)
                if len(cells) != width:
                    raise BadLine(line, _describe_wrong_width(len(cells), width, dialect))
                yield _ParsedRow(line, cells, raw_lines)
            line += len(raw_lines)
            row_characters, raw_lines = 0, []
    except csv.Error as error:
        raise BadLine(line, f'{error}. Put a cell that has a quote inside quotes, and write the quote as ""') from error


def _check_header(line: int, cells: list[str]) -> None:
    names = [cell.strip() for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise BadLine(line, "a column's name appears twice")


def _describe_wrong_width(count: int, width: int, dialect: Dialect) -> str:
    cause = f"it has {count} cells, but the header, on line {dialect.header_line}, has {width}"
    if count < width:
        return cause
    return f"{cause}. Put quotes around a cell that holds {dialect.delimiter!r}, and delete any title above the header"


def check_sign(answer: object) -> None:
    """Raise ValueError for `(7)` or `7-`. A spreadsheet means -7 by them, but they may be an option or a charge."""
    if isinstance(answer, str) and (match := _ACCOUNTING_NEGATIVE.fullmatch(answer.strip())):
        raise ValueError(
            f"the answer {match[0]!r:.80} may be a negative number in an accounting format. "
            f"Write -{match[1] or match[2]:.80} if it is, and \\boxed{{{match[0]:.80}}} if it is not"
        )


@dataclass(frozen=True)
class DecimalCommas:
    """Converts answers that are written with a decimal comma: `0,5` becomes `0.5`, and `1,500` becomes `1.500`."""

    # Whether `1.500` means 1500. If not, it is left alone, because pandas and Swiss spreadsheets mean 1.5 by it.
    dots_group_thousands: bool

    @classmethod
    def detect(cls, delimiter: str | None, answers: Iterable[object]) -> Self | None:
        """Return a converter if a file has decimal commas, judging by its delimiter and a sample of its answers.

        Spreadsheets write semicolons where the decimal mark is a comma, so that delimiter is enough. With another one,
        `1,500` may be 1500 and `1,3` a list. Then one answer must be unambiguous, as `0,5` and `1.234,5` are, and every
        answer with a comma must be a number.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        numbers = [number for text in texts if (number := _NUMBER.fullmatch(text))]
        decimals = [number for number in numbers if number["fraction"]]
        is_proven = any(number["whole"] == "0" or "." in number["whole"] for number in decimals)
        if delimiter == ";" or (delimiter and is_proven and len(decimals) == sum("," in text for text in texts)):
            return cls(bool(decimals) or any(number["whole"].count(".") > 1 for number in numbers))
        return None

    def convert(self, answer: object) -> object:
        """Convert an answer that is one number, with or without a unit. Any other answer is returned unchanged."""
        if not isinstance(answer, str) or not (number := _NUMBER.fullmatch(answer)):
            return answer
        if not number["fraction"] and number["whole"].count(".") == 1 and not self.dots_group_thousands:
            return answer
        whole = re.sub(r"\D", "", number["whole"])
        fraction = f".{number['fraction']}" if number["fraction"] else ""
        return f"{number['before']}{whole}{fraction}{number['after']}"
