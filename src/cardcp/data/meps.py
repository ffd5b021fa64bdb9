"""The Medical Expenditure Panel Survey, prepared as by Romano, Patterson and Candès (2019).

The target is a person's use of medical services in a year: visits, nights in hospital and days of
home care. Negative codes mark answers that do not apply (-1) or are unknown (below -1).
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cardcp.data.number_files import DAMAGE, REMEDY, open_bytes
from cardcp.data.published import Published
from cardcp.errors import CardcpError

AGREEMENT = "https://meps.ahrq.gov/data_stats/data_use.jsp"

# Names that end in {} take the survey's year.
NUMBERS = ("AGE53X", "PCS42", "MCS42", "K6SUM42", "PERWT{}F")
USES = ("OBTOTV{}", "OPTOTV{}", "ERTOT{}", "IPNGTD{}", "HHTOTD{}")
ALWAYS_ANSWERED = ("REGION53", "MARRY53X", "ASTHDX")
MAY_NOT_APPLY = (
    *("FTSTU53X", "ACTDTY53", "HONRDC53", "RTHLTH53", "MNHLTH53", "HIBPDX", "CHDDX", "ANGIDX"),
    *("MIDX", "OHRTDX", "STRKDX", "EMPHDX", "CHBRON53", "CHOLDX", "CANCERDX", "DIABDX"),
    *("JTPAIN53", "ARTHDX", "ARTHTYPE", "ADHDADDX", "PREGNT53", "WLKLIM53", "ACTLIM53"),
    *("SOCLIM53", "COGLIM53", "DFHEAR42", "DFSEE42", "ADSMOK42", "PHQ242", "EMPST53"),
    *("POVCAT{}", "INSCOV{}"),
)
SCHOOLING = ("EDUCYR", "HIDEG")  # these only select rows


@dataclass(kw_only=True, eq=False, repr=False)
class MEPS(Published):
    """One panel of a full-year file, in SAS transport format.

    Attributes:
        panel: 19, 20 or 21.
        year: The two digits that end some of its variables' names.
        agree: Whether the user accepts the data use agreement. Nothing is read without it.
    """

    panel: int
    year: int
    agree: bool = False

    def read(self) -> pd.DataFrame:
        if self.agree is not True:
            raise CardcpError(
                "MEPS may be used only for statistics, with no attempt to identify anyone. Read "
                f"its data use agreement, {AGREEMENT}, and add data.agree=true if you accept it."
            )
        return super().read()

    def read_part(self, path: Path, member: str | None) -> pd.DataFrame:
        def values(*names: str) -> np.ndarray:
            # The reader turns the format's zeros into 5e-79.
            return frame[[name.format(self.year) for name in names]].to_numpy(float).round(8)

        categories = ("SEX", *ALWAYS_ANSWERED, *MAY_NOT_APPLY)
        try:
            with open_bytes(path, member) as raw:
                frame = pd.read_sas(raw, format="xport")
            kept = (
                (values("PANEL")[:, 0] == self.panel)
                & (values("AGE53X", *ALWAYS_ANSWERED, *USES) >= 0).all(1)
                & (values(*MAY_NOT_APPLY, *SCHOOLING) >= -1).all(1)
            )
            white = (values("HISPANX", "RACEV2X") == [2, 1]).all(1)
            table = np.column_stack([values(*NUMBERS, *categories), white, values(*USES).sum(1)])
        except (*DAMAGE, StopIteration) as error:
            raise CardcpError(f"{path} is not a whole MEPS file: {error}. {REMEDY}") from error
        self.categorical = [name.format(self.year) for name in categories]
        numbers = [name.format(self.year) for name in NUMBERS]
        columns = [*numbers, *self.categorical, "RACE", "utilization"]
        return pd.DataFrame(table[kept], columns=columns)
