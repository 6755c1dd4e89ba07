"""Several processes on one folder, through mixed faults. $AGENTGPU_FAULTS and $AGENTGPU_SEED pick them."""

import faulthandler
import json
import os
import subprocess
import sys
from pathlib import Path

FAULTS = int(os.environ.get("AGENTGPU_FAULTS", "40"))
SEED = int(os.environ.get("AGENTGPU_SEED", "1"))
DRIVER = Path(__file__).parent / "chaos" / "driver.py"

KINDS_OF_FAULT = {
    *("kill worker", "kill daemon", "stop worker", "stop daemon", "restart worker"),
    *("fork and keep runtime", "fork and open runtime", "fill disk", "restore"),
}
KINDS_OF_WORK = {
    *("run", "keyless", "chat", "chat of several tenants", "sub-agent"),
    *("plain_unsafe", "async_unsafe", "plain_safe", "async_safe", "approved_unsafe", "repeated safe tool"),
    *("answer from another process", "sent", "cancelled", "recovered", "audit"),
    *("result after fork_and_keep_runtime", "result after fork_and_open_runtime"),
}


def on_a_small_disk(folder):
    """A prefix that gives a command a disk of its own there. Empty if the kernel doesn't allow that."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=192m none "$0" && exec "$@"', folder]
    try:
        subprocess.run([*prefix, "true"], capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        return []
    return prefix


def test_no_fault_breaks_a_promise(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = [*on_a_small_disk(disk), sys.executable, DRIVER, tmp_path, str(FAULTS), str(SEED)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if "AGENTGPU_FAULTS" in os.environ:
        faulthandler.cancel_dump_traceback_later()  # It may take longer than any other test is given.
    driver = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert driver.returncode == 0, f"seed {SEED}: see the standard error, and {tmp_path / 'events.jsonl'}"

    counts = json.loads(driver.stdout)
    print(f"seed {SEED}: {counts}")
    assert sum(counts["faults"].values()) >= FAULTS
    assert set(counts["faults"]) == KINDS_OF_FAULT
    assert set(counts["work"]) == KINDS_OF_WORK
