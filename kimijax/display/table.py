"""Tables of text, rendered for a terminal, as Markdown and as LaTeX."""

import re
from dataclasses import dataclass, field

# Every ASCII mark that opens markup in CommonMark or on GitHub. An underscore inside a word cannot.
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_MARKS = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be read as part of the line break before it.
        "[": "{[}",
        "*": "{*}",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
        "\N{PLUS-MINUS SIGN}": r"$\pm$",
        "`": r"\textasciigrave{}",
    }
)
_ROWS_ON_A_PAGE = 40


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells. `name` names its files, and `numeric` columns align right."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: range = range(0)
    notes: list[str] = field(default_factory=list)

    @property
    def is_long(self) -> bool:
        return len(self.rows) > _ROWS_ON_A_PAGE

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            escaped = (_MARKDOWN_MARKS.sub(r"\\\g<0>", _one_line(cell)) for cell in cells)
            return f"| {' | '.join(escaped)} |\n"

        rule = ["--:" if index in self.numeric else "---" for index in range(len(self.header))]
        return "".join(map(line, [self.header, rule, *self.rows]))

    def latex(self) -> str:
        def line(cells: list[str]) -> str:
            escaped = " & ".join(_one_line(cell).translate(_LATEX_MARKS) for cell in cells)
            return re.sub("-(?=-)", "-{}", escaped) + r" \\"

        columns = "".join("r" if i in self.numeric else "l" for i in range(len(self.header)))
        environment = "longtable" if self.is_long else "tabular"
        lines = [
            rf"% Needs \usepackage{{booktabs{',longtable' if self.is_long else ''}}}",
            rf"\begin{{{environment}}}{{{columns}}}",
            r"\toprule",
            line(self.header),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
            rf"\end{{{environment}}}",
        ]
        return "\n".join(lines) + "\n"


def aligned(rows: list[list[str]], numeric: range = range(0)) -> list[str]:
    """Return the lines of a table for a terminal. The `numeric` columns align right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'>' if i in numeric else '<'}{width}" for i, width in enumerate(widths)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
