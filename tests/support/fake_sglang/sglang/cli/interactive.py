"""The cookbook is the folder `_commands` beside the file that SCRIPTED names."""

import os
import shlex

__file__ = os.environ["SCRIPTED"]


def _hardware_ids(device_name):
    return ("scripted",)


def command_argv(command):
    return shlex.split(command)[2:]
