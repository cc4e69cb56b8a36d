"""What a save's folder and an `Offload`'s folder may hold besides their own files."""

import re

LOCK = ".lock"
# What file systems, file browsers and version control leave in a folder that is otherwise empty.
_IGNORED_FILE = re.compile(
    r"lost\+found|\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory|\.nfs\w+|\.fuse_hidden\w+"
    r"|\.Trash.*|\.snapshots?|\.ipynb_checkpoints|\.gitkeep|\.gitignore|\.keep"
)


def is_ignored(name: str) -> bool:
    return name == LOCK or bool(_IGNORED_FILE.fullmatch(name))
