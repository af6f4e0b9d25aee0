"""The programs that run inside a sandbox. They are sent to it as text, and need only the standard library."""
