"""Start a background program, which reads the image only after this process has exited."""

import os
import sys

delayed_code = "import sqlite3, torch.late; print(torch.late.VALUE)"
wait_for_parent = f"while kill -0 {os.getpid()}; do sleep 1; done; sleep 5"
os.system(f"""nohup sh -c '{wait_for_parent}; {sys.executable} -c "{delayed_code}" >tmp; mv tmp late' >log 2>&1 &""")
print("parent")
