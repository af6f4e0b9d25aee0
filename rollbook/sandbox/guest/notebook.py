"""Run cells of code in one namespace. Each line of input is a cell as JSON, and is answered by its output as JSON."""

import ast
import linecache
import os
import sys
import traceback

from rollbook.sandbox.guest.channel import Channel

MAX_OUTPUT_BYTES = 2**20


def run_cell(code: str, name: str, namespace: dict[str, object]) -> None:
    """Run the code, and print the value of a final expression or the traceback of an error."""
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    try:
        statements = ast.parse(code, name).body
        final = [statements.pop()] if statements and isinstance(statements[-1], ast.Expr) else []
        exec(compile(ast.Module(statements, []), name, "exec"), namespace)
        exec(compile(ast.Interactive(final), name, "single"), namespace)
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != name:
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)


def main() -> None:
    channel, pid = Channel(), os.getpid()
    module = sys.modules["__main__"] = type(sys)("__main__")
    output = os.open(".output", os.O_CREAT | os.O_RDWR | os.O_APPEND)  # It also collects the output of subprocesses.
    os.unlink(".output")
    for number, code in enumerate(iter(channel.receive, None), 1):
        os.ftruncate(output, 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = stream = os.fdopen(1, "w", buffering=1, errors="replace", closefd=False)
        run_cell(code, f"<cell {number}>", vars(module))
        if not stream.closed:
            stream.flush()
        if os.getpid() != pid:  # The cell has forked, and only one process may answer.
            os._exit(0)
        channel.send(os.pread(output, MAX_OUTPUT_BYTES, 0).decode(errors="replace"))


main()
