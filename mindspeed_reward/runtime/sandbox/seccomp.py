"""The system calls that a program under Landlock may not make, as Landlock itself covers little but files."""

import errno
import os
import socket
import tempfile
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from mindspeed_reward.runtime.sandbox.protocol import SandboxError

# The ways to other processes, their memory and the kernel's shared state, and those that would go round this filter.
_FORBIDDEN = (
    "ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp process_madvise migrate_pages move_pages "
    "shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink "
    "add_key request_key keyctl inotify_add_watch fanotify_init syslog "
    "io_uring_setup bpf perf_event_open userfaultfd unshare setns"
)
_EXTENDED_ATTRIBUTES = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
# A file's owner may do these, whatever Landlock says.
_OF_OWNERS = "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat"
# By number, which is the same on every architecture, as an older libseccomp does not know their names.
_FCHMODAT2, _SETXATTRAT, _REMOVEXATTRAT, _FILE_SETATTR = 452, 463, 466, 469
# The first versions of Landlock that cover truncation and signals.
_TRUNCATION_ABI, _SIGNALS_ABI = 3, 6
_LOW_32_BITS = 0xFFFFFFFF

# A system call, the error that it gives, and conditions: an argument's position, a comparison's name and its operands.
_Rule = tuple[Any, ...]


def compile_filters(landlock_abi: int) -> dict[str, bytes]:
    """The filter for every confined process, and the one that is added for a program that runs as our own user."""
    try:
        seccomp = import_module("pyseccomp")
    except (RuntimeError, OSError, AttributeError) as error:
        raise SandboxError(f"libseccomp cannot be loaded ({error}); install libseccomp2") from None
    # These report success and do nothing, as `shutil.copy` and linkers would fail on an error.
    of_owners = [(call, 0) for call in (*_OF_OWNERS.split(), _FCHMODAT2)]
    try:
        return {
            "filter": _compile(seccomp, [*_network_rules(), *_process_rules(landlock_abi), *_file_rules(landlock_abi)]),
            "owners_filter": _compile(seccomp, of_owners),
        }
    except OSError as error:
        raise SandboxError(f"libseccomp refused its rules: {error}") from None


def _network_rules() -> Iterator[_Rule]:
    """A stream socket can be made, as libraries do that on import, but it can never be connected or bound."""
    yield "connect", errno.ENETUNREACH
    for call in ("bind", "listen"):
        yield call, errno.ENETDOWN
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # TCP Fast Open connects as it sends.
        yield call, errno.ENETUNREACH, (flags, "MASKED_EQ", socket.MSG_FASTOPEN, socket.MSG_FASTOPEN)
    families: set[int] = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6}
    allowed = [(0, families), (2, {0, socket.IPPROTO_TCP})]
    for call in ("socket", "socketpair"):
        for argument, values in allowed:
            yield call, errno.ENETUNREACH, (argument, "GT", max(values))
            for value in set(range(max(values))) - values:
                yield call, errno.ENETUNREACH, (argument, "EQ", value)
        kinds = {socket.SOCK_STREAM, socket.SOCK_SEQPACKET} if call == "socketpair" else {socket.SOCK_STREAM}
        for kind in set(range(16)) - kinds:
            yield call, errno.ENETUNREACH, (1, "MASKED_EQ", 15, kind)


def _process_rules(landlock_abi: int) -> Iterator[_Rule]:
    for call in _FORBIDDEN.split():
        yield call, errno.EPERM
    for call in ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr"):
        yield call, errno.EPERM, (0, "NE", 0)  # 0 is the caller itself.
    for call in ("setpriority", "ioprio_set"):
        yield call, errno.EPERM
    if landlock_abi < _SIGNALS_ABI:
        # A filter cannot tell a program's own children from other processes. It can keep it from all, and from us.
        for target in (-1, os.getpid(), -os.getpgid(0)):
            for call in ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_open"):
                yield call, errno.EPERM, (0, "MASKED_EQ", _LOW_32_BITS, target & _LOW_32_BITS)


def _file_rules(landlock_abi: int) -> Iterator[_Rule]:
    for call in (*_EXTENDED_ATTRIBUTES.split(), _SETXATTRAT, _REMOVEXATTRAT, _FILE_SETATTR):
        yield call, errno.ENOTSUP
    if landlock_abi < _TRUNCATION_ABI:
        yield "truncate", errno.EACCES
        yield "openat2", errno.ENOSYS
        for call, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):  # Neither asks for the right to write, yet both truncate.
                yield call, errno.EACCES, (flags, "MASKED_EQ", os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC)


def _compile(seccomp: Any, rules: list[_Rule]) -> bytes:
    compiled = seccomp.SyscallFilter(seccomp.ALLOW)
    for call, error, *conditions in rules:
        number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, call) if isinstance(call, str) else call
        if number >= 0:  # Otherwise this architecture has no such call.
            arguments = [seccomp.Arg(place, getattr(seccomp, name), *rest) for place, name, *rest in conditions]
            compiled.add_rule(seccomp.ERRNO(error), number, *arguments)
    with tempfile.TemporaryFile() as file:
        compiled.export_bpf(file)
        file.seek(0)
        return file.read()
