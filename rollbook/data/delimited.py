"""Read CSV and TSV files: find the delimiter, the header and, in a TSV file, whether quotes are syntax or text.

Numbers as spreadsheets write them where the decimal mark is a comma, which is why their CSV has semicolons.
"""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from rollbook.data.json_rows import MAX_LINE_CHARACTERS
from rollbook.errors import ConfigError

_NUMBER = re.compile(
    r"""
    (?P<before> [-+\u2212$€£\s]* )
    (?P<whole> \d+ | [1-9]\d{0,2} (?: [.\ \u00a0\u202f'] \d{3} )+ )
    (?: , (?P<fraction> \d+ ) )?
    (?P<after> (?: [eE] [-+]? \d+ )? (?: \s* (?: [%$€£°] | [^\W\d_] ) [^,.;\d]*+ \d? )? \s* )
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class DecimalCommas:
    """Gives the answers of such a file a decimal point: `0,5` becomes `0.5`, and `1,500` becomes `1.500`."""

    dots_group_thousands: (
        bool  # Otherwise `1.500` is left as it is, since pandas and Swiss spreadsheets mean 1.5 by it.
    )

    @classmethod
    def found_in(cls, delimiter: str | None, answers: Iterable[Any]) -> "DecimalCommas | None":
        """Return None unless the file has decimal commas, given its delimiter and a sample of its answers.

        A semicolon says so. With another delimiter, `1,500` may be 1500 and `1,3` a list, so one answer has to prove
        it, as `0,5` and `1.234,5` do, and every answer with a comma has to be a number.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        numbers = [number for text in texts if (number := _NUMBER.fullmatch(text))]
        decimals = [number for number in numbers if number["fraction"]]
        is_proven = any(number["whole"] == "0" or "." in number["whole"] for number in decimals)
        if delimiter == ";" or (delimiter and is_proven and len(decimals) == sum("," in text for text in texts)):
            return cls(bool(decimals) or any(number["whole"].count(".") > 1 for number in numbers))
        return None

    def convert(self, answer: Any) -> Any:
        """Anything other than one number, with or without a unit, is returned as it is."""
        if not isinstance(answer, str) or not (number := _NUMBER.fullmatch(answer)):
            return answer
        if not number["fraction"] and number["whole"].count(".") == 1 and not self.dots_group_thousands:
            return answer
        whole, fraction = re.sub(r"\D", "", number["whole"]), f".{number['fraction']}" if number["fraction"] else ""
        return f"{number['before']}{whole}{fraction}{number['after']}"


log = logging.getLogger(__name__)

MAX_TITLE_LINES = 30
_DELIMITERS = ",;\t"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)  # Excel's way to name the delimiter
_QUOTED_CELL = re.compile(r'(?<![^\t])"[^"]*(?:""[^"]*)*"(?![^\t\r\n])')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header_line: int  # Lines count from 1. Those above the header are titles, empty, or `sep=`.
    titles: tuple[str, ...] = ()
    quoted: bool = True
    strips_spaces: bool = False


class _Row(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]  # The lines of the file that the row was read from.


class _BadRow(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def read_rows(path: Path, usual_names: Collection[str], strip_spaces: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with its line number. `usual_names` are lower-case column names that mark a line as the header.

    With `strip_spaces`, the spaces after a comma or a semicolon are not part of the next cell.
    """
    dialect = find_dialect(path, usual_names)
    if dialect.titles:
        log.info("%s: the header is on line %d, and the title above it is skipped.", path, dialect.header_line)
    with _opened(path) as file:
        if dialect.delimiter == "\t":
            dialect = replace(dialect, quoted=_is_quoted(path, file, dialect))
        else:
            dialect = replace(dialect, strips_spaces=strip_spaces)
        rows = _rows(file, dialect)
        if header := next(rows, None):
            for row in rows:
                if len(row.cells) == 1 or row.cells != header.cells:  # Files that were joined repeat their header.
                    yield row.line, dict(zip(header.cells, row.cells, strict=True))


def find_dialect(path: Path, usual_names: Collection[str]) -> Dialect:
    """Find the delimiter and the header from the beginning of the file."""
    with _opened(path) as file:
        lines = [line.rstrip("\r\n") for line in _beginning(file)]
    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else _DELIMITERS  # The first one wins a tie.
    if lines and (named := _SEPARATOR_LINE.fullmatch(lines[0])):
        delimiters, lines[0] = named[1], ""
    candidates = []
    for number, line in enumerate(lines, 1):
        delimiter = max(delimiters, key=re.sub('"[^"]*"', "", line).count)
        if names := [name for cell in next(csv.reader([line], delimiter=delimiter)) if (name := cell.strip(' "'))]:
            candidates.append((Dialect(delimiter, number), names))
    if not candidates:
        return Dialect(delimiters[0], len(lines) + 1)
    index = _header_index(candidates, lines, usual_names)
    return replace(candidates[index][0], titles=tuple(lines[title.header_line - 1] for title, _ in candidates[:index]))


def _header_index(candidates: list[tuple[Dialect, list[str]]], lines: list[str], usual_names: Collection[str]) -> int:
    """Return which of the first non-empty lines is the header. Lines that could be rows are never taken for titles."""
    open_quotes = (lines[dialect.header_line - 1].count('"') % 2 for dialect, _ in candidates)
    end = next(itertools.compress(itertools.count(1), open_quotes), None)  # What follows may be inside a cell.
    for index, (dialect, names) in enumerate(candidates[:end]):
        if known := sum(name.casefold() in usual_names for name in names):
            is_set_apart = index and candidates[index - 1][0].header_line < dialect.header_line - 1
            above = ((other.delimiter, len(cells)) for other, cells in candidates[:index])
            is_widest = all(mark != dialect.delimiter or width < len(names) for mark, width in above)
            if known > 1 or is_set_apart or is_widest:
                return index
            break
    for index, (dialect, names) in enumerate(candidates[:end]):
        if len(names) > 1:  # The lines above have one cell. They are titles, unless the whole table has one column.
            following = [lines[other.header_line - 1] for other, _ in candidates[index + 1 : index + 4]]
            return index if following and all(dialect.delimiter in line for line in following) else 0
    return 0


def _is_quoted(path: Path, file: TextIO, dialect: Dialect) -> bool:
    """Tell the TSV that spreadsheets and pandas write, which quotes like CSV, from plain TSV, where a quote is text.

    Both readings are tried on the whole file, because a stray quote can join rows without any syntax error.
    """
    plain_error = quoted_error = None
    try:
        for _ in _rows(file, replace(dialect, quoted=False)):
            pass
    except _BadRow as error:
        plain_error = error
    has_bare_quote = has_doubled_quote = has_multiline_cell = False
    joined_line = None  # The first row that spans several lines, each of which would be a whole row by itself.
    try:
        for row in _rows(file, dialect):
            if '"' in (source := "".join(row.source)):
                has_bare_quote |= '"' in _QUOTED_CELL.sub("", source)  # A writer that quotes would have quoted it.
                has_doubled_quote |= any('""' in cell[1:-1] for cell in _QUOTED_CELL.findall(source))
                if len(row.source) > 1 and _are_rows(row.source, len(row.cells)):
                    joined_line = joined_line or row.line
                elif len(row.source) > 1:
                    has_multiline_cell = True
    except _BadRow as error:
        quoted_error = error

    if plain_error and quoted_error:
        raise max(quoted_error, plain_error, key=lambda error: error.line)
    if plain_error and joined_line and not (has_doubled_quote or has_multiline_cell):
        raise plain_error  # The quoted reading succeeds only because it joins rows.
    if plain_error:
        return True
    if quoted_error or has_bare_quote:
        return False
    if joined_line and has_doubled_quote:
        cause = (
            "the quote here either opens a cell of several lines or is part of the text. Save the file as JSON Lines"
        )
        raise _BadRow(joined_line, cause)
    if joined_line and not has_multiline_cell:
        log.info("%s: every line is a whole row, so the quote on line %d is read as text.", path, joined_line)
        return False
    return True


def _are_rows(lines: list[str], width: int) -> bool:
    """Lines that begin with a tab are indented code or text, and not rows."""
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines if line.strip())


def _rows(file: TextIO, dialect: Dialect) -> Iterator[_Row]:
    """Yield the header and then every row that is not empty, each with as many cells as the header."""
    line, size, width = dialect.header_line, 0, 0
    source: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal size
        while text := file.readline(MAX_LINE_CHARACTERS + 1):
            if (size := size + len(text)) > MAX_LINE_CHARACTERS:
                raise _BadRow(line, f"the row is longer than {MAX_LINE_CHARACTERS:,} characters")
            source.append(text)
            yield text

    file.seek(0)
    for _ in range(dialect.header_line - 1):
        file.readline()
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.strips_spaces, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if not width:
                    width = _check_header(line, cells)
                if len(cells) != width:
                    raise _BadRow(line, _wrong_width(len(cells), width, dialect))
                yield _Row(line, cells, source)
            line, size, source = line + len(source), 0, []
    except csv.Error as error:
        raise _BadRow(line, f'{error}. Put a cell that has a quote inside quotes, and write the quote as ""') from error


def _check_header(line: int, cells: list[str]) -> int:
    names = [name for cell in cells if (name := cell.strip())]
    if len(set(names)) < len(names):
        raise _BadRow(line, "a column's name appears twice")
    return len(cells)


def _wrong_width(count: int, width: int, dialect: Dialect) -> str:
    cause = f"it has {count} cells, but the header, on line {dialect.header_line}, has {width}"
    if count < width:
        return cause
    return f"{cause}. Put quotes around a cell that holds {dialect.delimiter!r}, and delete any title above the header"


def _beginning(file: TextIO) -> list[str]:
    lines = []
    for line in itertools.islice(iter(lambda: file.readline(2**16), ""), MAX_TITLE_LINES + 4):
        lines.append(line)
        if not line.endswith(("\r", "\n")):  # This is the last line, or the beginning of a very long one.
            break
    return lines


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    csv.field_size_limit(2**31 - 1)  # `_rows` limits the whole row.
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV.") from error
    except _BadRow as error:
        raise ConfigError(f"{path}, line {error.line}: {error.cause}.") from error
