"""A system-call filter for the ways out that neither mounts nor Landlock close."""

import errno
import os
import socket
import struct
from typing import NamedTuple


class _Machine(NamedTuple):
    audit: int
    socket: int
    socketpair: int
    keyring: tuple[int, ...]  # add_key, request_key, keyctl
    modes: tuple[int, ...]  # the chmod, chown, setxattr and removexattr families


_MACHINES = {
    "x86_64": _Machine(0xC000003E, 41, 53, (248, 249, 250), (*range(90, 95), 260, 268, 188, 189, 190, 197, 198, 199)),
    "aarch64": _Machine(0xC00000B7, 198, 199, (217, 218, 219), (52, 53, 54, 55, 5, 6, 7, 14, 15, 16)),
}
_NEWER_MODES = (452, 463, 466)  # fchmodat2, setxattrat and removexattrat, numbered alike everywhere
_IO_URING_SETUP = 425  # a ring makes sockets without the system call
_X32 = 0x40000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24  # offsets in seccomp_data
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_AF_NETLINK, _SOCKET_TYPE = 16, 0xF


def program(*, unix: bool, internet: bool, modes: bool = True, foreign: bool = False) -> bytes | None:
    """Each flag allows something; `foreign` is the calls of 32-bit programs, which pass unchecked or not at all."""
    if not (machine := _MACHINES.get(os.uname().machine)):
        return None
    families = [_AF_NETLINK, *[socket.AF_UNIX] * unix, *[socket.AF_INET, socket.AF_INET6] * internet]
    missing, denied = _ERRNO | errno.ENOSYS, _ERRNO | errno.EACCES
    other = _step(_RETURN, _ALLOW if foreign else missing)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, machine.audit, 1, 0), other]
    steps += [_step(_LOAD, _NUMBER), _step(_IF_AT_LEAST, _X32, 0, 1), other]
    steps += [_case(number, missing) for number in (_IO_URING_SETUP, *machine.keyring)]
    steps += [_case(number, denied) for number in (() if modes else (*machine.modes, *_NEWER_MODES))]
    if not unix:  # one of a pair of datagram sockets can send to any address
        pair = [_step(_LOAD, _SECOND_ARGUMENT), _step(_AND, _SOCKET_TYPE)]
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            pair += [_step(_IF_EQUAL, kind, 0, 1), _step(_RETURN, _ALLOW)]
        steps += [_step(_IF_EQUAL, machine.socketpair, 0, len(pair) + 1), *pair, _step(_RETURN, denied)]
    steps += [_step(_IF_EQUAL, machine.socket, 1, 0), _step(_RETURN, _ALLOW), _step(_LOAD, _FIRST_ARGUMENT)]
    steps += [*(_case(family, _ALLOW) for family in families), _step(_RETURN, denied)]
    return b"".join(steps)


def _case(value: int, verdict: int) -> bytes:
    return _step(_IF_EQUAL, value, 0, 1) + _step(_RETURN, verdict)


def _step(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
