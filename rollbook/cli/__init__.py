"""The `rollbook` command. It parses arguments and prints results, and leaves the work to the layers below."""
