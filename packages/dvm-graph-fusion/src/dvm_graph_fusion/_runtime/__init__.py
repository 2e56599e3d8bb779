"""``Region``: a program that users can call, disassemble and write out as a script."""
