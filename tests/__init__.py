import signal

# On Windows, os.kill ends a process at once whatever the number, and makes that its exit code.
vars(signal).setdefault("SIGKILL", 9)
