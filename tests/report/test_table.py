import shutil
import string
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kimijax.display.table import TextTable

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(string.punctuation + "ab1 \né注", min_size=1, max_size=12).filter(str.strip))
def test_a_markdown_parser_reads_every_cell_back_as_plain_text(cell):
    tokens = MARKDOWN.parse(TextTable("t", "T", ["a", "b"], [[cell, "1"]]).markdown())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[part.type for part in parts] for parts in cells] == [["text"]] * 4
    assert [parts[0].content for parts in cells] == ["a", "b", " ".join(cell.split()), "1"]


def test_latex_escapes_its_marks_and_aligns_numbers():
    table = TextTable("t", "T", ["Arm", "Loss"], [[r"[a_b] 5% $x$ & \end --y", "1.5"]], range(1, 2))
    assert r"\begin{tabular}{lr}" in table.latex()
    assert r"{[}a\_b] 5\% \$x\$ \& \textbackslash{}end -{}-y & 1.5 \\" in table.latex()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("repeats", [1, 5])
def test_latex_typesets_any_mark_anywhere_in_a_row(tmp_path, repeats):
    rows = [
        [f"{mark}é{mark}", "1.2\N{MULTIPLICATION SIGN} ± 3"] for mark in string.punctuation
    ] * repeats
    body = TextTable("t", "T", ["a", "b"], rows).latex()
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout
