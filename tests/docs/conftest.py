import signal
import sys
from pathlib import Path

# The mock provider is built on the one that tests the package.
sys.path.append(str(Path(__file__).parents[1] / "python"))

# A shell's background jobs ignore Ctrl-C, and the pages' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
