"""The argument parser that every command uses."""

from argparse import ArgumentParser
from typing import NoReturn

from handgrad.errors import UserError


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")
