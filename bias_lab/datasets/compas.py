"""ProPublica's COMPAS table (Angwin et al. 2016): risk scores and two-year recidivism."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bias_lab.datasets.downloads import fetch_file
from bias_lab.errors import BiasLabError, summarize_error
from bias_lab.paths import get_benchmark_directory, write_files

FILE = "compas-scores-two-years.csv"
COLUMNS = ["sex", "age_cat", "race", "decile_score", "priors_count", "days_b_screening_arrest"]
COLUMNS += ["c_charge_degree", "is_recid", "score_text", "two_year_recid"]


def load_compas() -> pd.DataFrame:
    """Load the COMPAS table, downloading it if necessary.

    The published file names real people, so only non-identifying columns are saved and returned.

    Returns:
        All 7,214 rows, with the columns `sex`, `age_cat`, `race`, `decile_score`, `priors_count`,
        `days_b_screening_arrest`, `c_charge_degree`, `is_recid`, `score_text` and `two_year_recid`.

    Raises:
        BiasLabError: If the file cannot be downloaded or read.
    """
    path = get_benchmark_directory() / "compas" / FILE
    if not path.exists():
        with TemporaryDirectory() as directory:
            table = _read_columns(fetch_file("compas", FILE, Path(directory)))
        write_files({path: table.to_csv(index=False)})
    return _read_columns(path)


def _read_columns(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, usecols=COLUMNS)[COLUMNS]
    except (OSError, ValueError) as error:
        raise BiasLabError(f"{path} is not the COMPAS table ({summarize_error(error)}).") from error
