"""The sweeper of cardcp's commands: Hydra's grid, with every job written down before any starts.

Hydra takes plugins only from this namespace, and imports them into every Hydra program. So this
file imports nothing of cardcp until it is used.
"""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class Sweeper(basic_sweeper.BasicSweeper):
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from cardcp.cli.dispatch import Dispatcher

        self.hydra_context, self.config = hydra_context, config
        self.launcher = Dispatcher()
        self.launcher.setup(hydra_context=hydra_context, task_function=task_function, config=config)

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """The dispatcher composes every job before it starts any."""
