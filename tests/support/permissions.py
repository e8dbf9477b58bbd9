"""Files that a process may not read, whether the tests run as root or not."""

import os

_OVERRIDES = "-dac_override,-dac_read_search"

UNPRIVILEGED = (
    ["setpriv", f"--bounding-set={_OVERRIDES}", f"--inh-caps={_OVERRIDES}"]
    if os.geteuid() == 0
    else []
)
"""Put before a command, this has it obey file modes, as any user but root does."""


def shut(path):
    """Make a file or a folder unreadable, as mode 0600 does for all but its owner."""
    path.chmod(0)
    return path
