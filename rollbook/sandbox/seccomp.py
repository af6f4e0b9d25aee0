"""The seccomp filter of the bubblewrap sandbox, which refuses the system calls that would get around its limits."""

import errno
import struct

from rollbook.sandbox.base import SandboxError

_MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # AUDIT_ARCH_* in linux/audit.h
# Each system call has its number on these two machines.
_CLONE, _CLONE3 = (56, 220), (435, 435)
_REFUSED = {
    # In a new user namespace, a program could mount a file system of any size.
    "unshare": (272, 97),
    # These hold memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # Namespaces do not hide the user's kernel keyring.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Ordinary programs need none of these, and they expose much of the kernel.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_SOCKET = (41, 198)
_AF_VSOCK = 40  # These sockets reach a virtual machine's host, whatever the network namespace.
_CLONE_NEWUSER = 0x10000000
_X32_CALLS = 0x40000000

# Classic BPF: an instruction is an opcode, the instructions to skip if true and if false, and a constant.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `struct seccomp_data`
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def compile_filter(machine: str) -> bytes:
    """Return the filter in the form that `bwrap --seccomp` reads."""
    if machine not in _MACHINES:
        raise SandboxError(f"it runs on {' and '.join(_MACHINES)}, not on {machine}")
    column = list(_MACHINES).index(machine)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _MACHINES[machine]), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE]
    for numbers in (*_REFUSED.values(), _CLONE3):  # A filter cannot read clone3's flags. libc then uses clone.
        program += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    for numbers, condition, value in ((_CLONE, _IF_ANY_BIT, _CLONE_NEWUSER), (_SOCKET, _IF_EQUAL, _AF_VSOCK)):
        program += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        program += [(condition, 0, 1, value), _REFUSE, _ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, _ALLOW))
