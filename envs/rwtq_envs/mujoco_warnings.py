"""Suppresses a MuJoCo warning that users cannot act on."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import mujoco

_handler_lock = threading.RLock()  # MuJoCo has one warning handler for the whole process.


@contextlib.contextmanager
def filter_model_warnings() -> Iterator[None]:
    """Suppress the deprecation of HalfCheetah's `settotalmass`, which MuJoCo prints and logs to a file."""

    def handle_warning(message: str) -> None:
        if "settotalmass" not in message:
            warnings.warn(message, stacklevel=2)

    with _handler_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*settotalmass")
        previous = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(handle_warning)
        try:
            yield
        finally:
            mujoco.set_mju_user_warning(previous)
