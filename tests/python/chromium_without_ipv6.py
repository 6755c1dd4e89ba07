#!/usr/bin/env python3
"""Starts Chromium without IPv6 sockets, since no flag stops its probe for a route to a public address."""

import ctypes
import errno
import os
import socket
import sys

# From seccomp.h.
ALLOW, FAIL_WITH, EQUALS = 0x7FFF_0000, 0x0005_0000, 4


class Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("operator", ctypes.c_int), ("values", ctypes.c_uint64 * 2))


seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
call = seccomp.seccomp_syscall_resolve_name(b"socket")
is_ipv6 = ctypes.byref(Comparison(0, EQUALS, (socket.AF_INET6, 0)))
assert seccomp.seccomp_rule_add_array(rules, FAIL_WITH | errno.EAFNOSUPPORT, call, 1, is_ipv6) == 0
assert seccomp.seccomp_load(rules) == 0
os.execvp("chromium", ["chromium", *sys.argv[1:]])
