"""Faults of the command line, which end in one line and status 2."""

import argparse
import os
from pathlib import Path


class UsageError(Exception):
    pass


def output_file(text: str) -> Path:
    """Checked ahead of the work, whose results would otherwise be lost."""
    path = Path(text).absolute()  # the user's code may change the folder
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"needs a file that can be written, in a folder that exists, not {text}")
    return path
