"""A table of text and numbers, as Markdown or LaTeX."""

import pandas as pd

from bias_lab.auditing.comparison.latex import escape_latex


def format_markdown_table(table: pd.DataFrame, digits: int = 2) -> str:
    """Format `table` without its index as Markdown, with `digits` decimal places."""
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
        for cells in _format_cells(table, digits)
    ]
    lines.insert(1, "|---" * table.shape[1] + "|")
    return "\n".join(lines) + "\n"


def format_latex_table(table: pd.DataFrame, caption: str = "", digits: int = 2) -> str:
    """Format `table` without its index as a booktabs table, with `caption` and `digits` decimal places."""
    heading, *body = (" & ".join(map(escape_latex, cells)) + r" \\" for cells in _format_cells(table, digits))
    alignment = "".join("r" if dtype.kind in "iuf" else "l" for dtype in table.dtypes)
    lines = [
        r"% Written by bias-lab replicate. Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table*}[tp]",
        r"\centering\footnotesize",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        *([rf"\caption{{{escape_latex(caption)}}}"] if caption else []),
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _format_cells(table: pd.DataFrame, digits: int) -> list[list[str]]:
    """Return the headings and then each row as text. A missing value is an empty cell."""

    def format_cell(cell: object) -> str:
        if pd.isna(cell) is True:
            return ""
        return f"{cell:.{digits}f}" if isinstance(cell, float) else str(cell)

    return [list(map(format_cell, cells)) for cells in [table.columns, *table.itertuples(index=False)]]
