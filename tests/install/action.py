"""Usage: action.py NAME=VALUE...

Runs the step of action.yml as a runner would. Each argument gives the value of an expression, such as
github.action_ref=v1.2.3, and the others are empty.
"""

import os
import pathlib
import re
import sys

import yaml

context = dict(argument.split("=", 1) for argument in sys.argv[1:])
action = yaml.safe_load(pathlib.Path(context["github.action_path"], "action.yml").read_text())
(step,) = action["runs"]["steps"]
assert step["shell"] == "bash"
assert "${{" not in step["run"], "an expression in the text of run would be taken for shell code"

values = {f"inputs.{name}": "" for name in action["inputs"]}
values |= {"github.action_ref": "", "github.action_repository": ""} | context
variables = {name: re.sub(r"\$\{\{ (\S+) }}", lambda found: values[found[1]], text) for name, text in step["env"].items()}
os.execvpe("bash", ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]], os.environ | variables)
