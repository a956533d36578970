"""argparse's private names."""

from argparse import ArgumentParser


def flags_of(parser: ArgumentParser) -> list[str]:
    return list(parser._option_string_actions)
