"""The daemon gets every signal, whatever library is at work on its event loop."""

import subprocess
import sys

from tests.support.daemon import clean_environment

# The daemon's process is set up as usual, and then reads CSV in place of serving while it is sent signals.
PROGRAM = """
import os, signal, sys, threading
import pyarrow as pa
from pyarrow import csv
from rtd.server import daemon
from rtd.server.config import load_config

received = threading.Semaphore(0)
signal.signal(signal.SIGTERM, lambda *_: received.release())

def send():
    for number in range(300):
        os.kill(os.getpid(), signal.SIGTERM)
        if not received.acquire(timeout=20):
            print(f"signal {number} was lost", flush=True)
            os._exit(1)
    os._exit(0)

async def read(_):
    threading.Thread(target=send).start()
    while True:
        csv.read_csv(pa.BufferReader(b"n\\n1\\n"), csv.ReadOptions(use_threads=False))

daemon._Daemon.run = read
daemon.run(load_config(None, {"warehouse": "warehouse", "state_dir": "state"}))
"""


def test_no_signal_is_lost_while_arrow_reads_csv(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
