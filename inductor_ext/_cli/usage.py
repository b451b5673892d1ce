"""Errors in the use of the command line, which print one line and exit with status 2."""

import argparse
import os
from pathlib import Path


class UsageError(Exception):
    pass


def output_file(text: str) -> Path:
    """Checks that the file can be written before the work starts, so that its results are not lost."""
    path = Path(text).absolute()  # The user's code may change the working folder.
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"needs a file that can be written, in a folder that exists, not {text}")
    return path
