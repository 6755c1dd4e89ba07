"""Every Python process of a page imports this first. It refuses to look up or reach another machine."""

import os
import sys

LOCAL = {None, "", "localhost", "127.0.0.1", "::1"}


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in LOCAL:
        with open(os.environ["REFUSED_HOSTS_FILE"], "a") as refused:
            print(host, file=refused)
        raise PermissionError(f"a page must not reach {host}")


sys.addaudithook(refuse_other_hosts)
