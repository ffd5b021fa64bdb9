"""cardcp's sweeper and launchers, as Hydra plugins. `cardcp.cli.dispatch` does their work.

Hydra imports this namespace into every Hydra program, so cardcp is imported only on use.
"""

from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.utils import JobReturn
from hydra.plugins import launcher


class LocalLauncher(launcher.Launcher):
    def __init__(self, **keys: Any) -> None:
        """Ignore the keys. The dispatcher reads them for each job, as they may use swept values."""

    def setup(self, **context: Any) -> None:
        from cardcp.cli.dispatch import Dispatcher

        self.dispatcher = Dispatcher(**context)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        return self.dispatcher.launch(job_overrides, initial_job_idx)


class SlurmLauncher(LocalLauncher):
    """The dispatcher reads from the config which launcher was chosen."""


class Sweeper(basic_sweeper.BasicSweeper):
    """Hydra's grid, with a record of every job written before any starts."""

    def setup(self, **context: Any) -> None:
        self.hydra_context, self.config = context["hydra_context"], context["config"]
        self.launcher = LocalLauncher()
        self.launcher.setup(**context)

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """Skip Hydra's check, since the dispatcher composes every job before it starts any."""
