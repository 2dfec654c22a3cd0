"""Worker processes that do not outlive their script."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """Call this in a worker process, which would otherwise wait for ever once its script has been killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
