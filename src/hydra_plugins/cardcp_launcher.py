"""cardcp's launchers as Hydra's plugins, for sweepers other than cardcp's own.

Like the sweeper beside it, this file imports nothing of cardcp until it is used.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins import launcher


class LocalLauncher(launcher.Launcher):
    def __init__(self, **keys: Any) -> None:
        """The dispatcher reads the keys for each job, since they may refer to swept ones."""

    def setup(self, **context: Any) -> None:
        from cardcp.cli.dispatch import Dispatcher

        self.dispatcher = Dispatcher()
        self.dispatcher.setup(**context)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self.dispatcher.launch(job_overrides, initial_job_idx)


class SlurmLauncher(LocalLauncher):
    """The dispatcher tells the two apart by name."""
