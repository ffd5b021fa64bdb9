"""Starting a wandb run without ever waiting at a prompt: offline, where it cannot be online."""

from typing import Any

import wandb

from cardcp.errors import CardcpError, warn

SECONDS_TO_CONNECT = 15
_unreachable: list[str] = []  # why, once a job of this process has found it so


def start(**keys: Any) -> wandb.Run:
    """Return a run, given the arguments of `wandb.init`."""
    mode = configured_mode()
    if mode in ("offline", "dryrun", "disabled"):
        return _start_unconnected("disabled" if mode == "disabled" else "offline", keys)
    why = "There is no wandb login (run wandb login, or set WANDB_API_KEY)"
    try:
        if _unreachable:
            why = _unreachable[0]
        elif wandb.login(prompt=False, verify=False):
            online = keys | {"mode": mode, "resume": "allow"}
            return _init(online, quiet=True, init_timeout=SECONDS_TO_CONNECT)
    except wandb.Error as error:
        _unreachable.append(why := f"wandb could not start online ({_brief(error)})")
    run = _start_unconnected("offline", keys)
    warn(f"{why}, so this job logs offline. Upload it with: wandb sync {run.settings.sync_dir}")
    return run


def configured_mode() -> str:
    """Return the mode in `WANDB_MODE`, or in wandb's own settings."""
    return wandb.setup().settings.mode


def _start_unconnected(mode: str, keys: dict[str, Any]) -> wandb.Run:
    """It gets a new id, since offline folders that share one replace each other on upload."""
    try:
        return _init(keys | {"mode": mode, "id": None}, silent=True)
    except (wandb.Error, ValueError) as error:
        raise CardcpError(
            f"wandb did not start ({_brief(error)}). Check the keys under logger."
        ) from error


def _init(keys: dict[str, Any], **settings: Any) -> wandb.Run:
    return wandb.init(
        **keys,
        reinit="create_new",  # a process does many jobs
        allow_val_change=True,  # a job may resume on other hardware
        settings=wandb.Settings(console="off", **settings),
    )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
