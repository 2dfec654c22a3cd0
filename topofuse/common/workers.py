import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """For a worker process, which would otherwise wait for ever once its script has been killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
