"""Interact with a program through a pseudo-terminal."""

import os
import pty
import select
import signal


def run_in_terminal(command, env, steps):
    """For each pair in `steps`, wait for the expected output and then send the keystrokes. Return the wait status."""
    pid, terminal = pty.fork()
    if not pid:
        for signal_number in signal.SIGINT, signal.SIGTSTP:
            signal.signal(signal_number, signal.SIG_DFL)
        os.execve(command[0], command, env)
    try:
        output = b""
        for expected_output, keystrokes in steps:
            while expected_output not in output:
                assert select.select([terminal], [], [], 60)[0], output
                output += os.read(terminal, 1000)
            os.write(terminal, keystrokes)
        return os.waitpid(pid, 0)[1]
    finally:
        os.close(terminal)
