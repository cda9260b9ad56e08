"""Tests of the examples, links and commands in the documentation."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import click
import pytest

from posejax.cli import posejax
from posejax.config.flattening import flatten_config
from posejax.config.overrides import resolve_config
from posejax.methods import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIG_KEYS = {key for name in METHODS for key in flatten_config(resolve_config({"model.name": name}).to_dict())}


def read_examples(page):
    """Return the Python code blocks of `page`, a path relative to docs/."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_pnp_examples_run(fast_compilation):
    namespace = {}
    for example in read_examples("pnp.md"):
        exec(example, namespace)
    assert namespace["solution"].covariance.shape == (8, 6, 6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_and_configs_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\(([\w/.-]+)[#)]", text)]
    paths += [ROOT / name for name in re.findall(r"configs/\w+\.py", text)]
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_use_valid_flags_and_config_keys(page):
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    for command_name, argument_text in re.findall(r'posejax ([a-z-]+)([^"\n]*(?:\n +\[.*)?)', script):
        tokens = shlex.split(re.sub(r"[][|]|\.\.\.", " ", argument_text), comments=True)
        command = posejax.commands[command_name]
        parameters = command.get_params(click.Context(command))
        valid_flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
        assert {token for token in tokens if token.startswith("--")} <= valid_flags
        assert {value.split("=")[0] for flag, value in pairwise(tokens) if flag == "--set"} <= CONFIG_KEYS | {"KEY"}
