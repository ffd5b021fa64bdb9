"""The series of `experiment=forecasting`, which are read from `data.root`."""

from dataclasses import dataclass, replace
from pathlib import Path

from cardcp.data.download import data_folders
from cardcp.data.series.module import Series
from cardcp.data.series.panel import Panel
from cardcp.data.series.reading import LongTable, Roles, Source
from cardcp.errors import CardcpError


@dataclass(kw_only=True, eq=False, repr=False)
class PublishedSeries(Series):
    """A published data set of series, which the user has saved as a long table.

    Attributes:
        file: The table's path under `data.root`.
        made_from: Where the values are published, for the error if the file is missing.
        standardise: Whether to standardise a lone series' targets by their training values.
    """

    file: str
    made_from: str
    standardise: bool = False

    def source(self) -> Source:
        if not (path := Path(self.path or data_folders(self.root)[0] / self.file)).exists():
            raise CardcpError(
                f"{path} is missing, and has no download. Make it from {self.made_from}, with a "
                "row for each series and time, or point data.path at such a file."
            )
        return Source(path, self._dialect)

    def _panel(self, long: LongTable, roles: Roles) -> Panel:
        panel = super()._panel(long, roles)
        if not self.standardise:
            return panel
        training = panel.values[: int(panel.lengths[0]) - sum(self._held_out_steps(panel))]
        return replace(panel, values=(panel.values - training.mean(0)) / training.std(0))
