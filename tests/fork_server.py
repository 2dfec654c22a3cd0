"""A `python` that has imported PyTorch already: `serve SOCKET` forks for each call with `SOCKET SCRIPT FLAGS`.

The fork gets the caller's arguments, folder, environment and streams. The server imports nothing of topofuse, which
reads its rank from the environment as it is imported.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import sys
import traceback

LIBRARIES = """
    torch peft scipy.stats sklearn.linear_model matplotlib.figure matplotlib.backends.backend_agg pyarrow.parquet av
    transformers.models.qwen3_5.modeling_qwen3_5 transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
    transformers.models.auto.processing_auto transformers.models.auto.modeling_auto deepspeed
"""


def become(words, folder, variables, streams):
    """Returns the script's exit status."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["huggingface_hub"].constants.HF_HUB_OFFLINE = "HF_HUB_OFFLINE" in variables  # read on import
    sys.argv = words
    sys.path[:1] = [os.path.dirname(os.path.abspath(words[0])), *variables.get("PYTHONPATH", "").split(os.pathsep)]
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as leaving:
        if not isinstance(leaving.code, str):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(address):
    gc.disable()
    for name in LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            status = become(*json.loads(connection.makefile().readline()), streams)
            sys.stdout.flush()
            connection.sendall(bytes([status]))
            os._exit(0)
        connection.close()


def call(address, words):
    if words[0] == "-c":
        os.execv(sys.executable, [sys.executable, *words])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    status = connection.recv(1)
    sys.exit(status[0] if status else "the fork died")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        call(sys.argv[1], sys.argv[2:])
