"""Read some setup code, a script and its input, and run the script as `python main.py < input.txt` would."""

import posix  # Importing `os` would slow down every start.
import sys


def main() -> None:
    setup, source, stdin = [sys.stdin.buffer.read(int(sys.stdin.buffer.readline())) for _ in range(3)]
    for name, data in (("main.py", source), ("input.txt", stdin)):
        with open(name, "wb") as file:
            file.write(data)
    with open("input.txt", "rb") as file:  # Contest programs ask for the size of their input, which a pipe lacks.
        posix.dup2(file.fileno(), 0)
    posix.unlink("input.txt")  # They also take this file as a sign to write their output to another.
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.argv = ["main.py"]
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = "main.py"
    exec(setup, vars(module))
    exec(compile(source, "main.py", "exec"), vars(module))


main()
