"""Runs a page's python blocks as one script. See Interpreter in sandbox.py."""

import os
import sys
import traceback
import types
from pathlib import Path


def run(script, page):
    with open(f"{script}.out", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        exec(compile(Path(script).read_text(), script, "exec"), vars(page))
    except BaseException as error:
        traceback.print_exception(error.with_traceback(error.__traceback__.tb_next))
        return 1
    return 0


def main():
    requests, statuses = map(int, sys.argv[1:])
    sys.argv, sys.path[0] = ["page.py"], os.getcwd()
    page = sys.modules["__main__"] = types.ModuleType("__main__")
    with open(requests) as lines:
        for line in lines:
            _, script = line.rstrip("\n").split(maxsplit=1)
            os.write(statuses, b"%d\n" % run(script, page))


if __name__ == "__main__":
    main()
