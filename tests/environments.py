"""Python environments that have semiseg's dependencies but not semiseg, at no cost in time or disk."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path


class BareEnvironment:
    def __init__(self, root):
        venv.create(root / "venv", symlinks=True)
        paths = sysconfig.get_paths("venv", {"base": root / "venv", "platbase": root / "venv"})
        self.root, self.scripts, self.site_packages = root, Path(paths["scripts"]), Path(paths["purelib"])
        dependencies = root / "dependencies"
        dependencies.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "semiseg" not in entry.name and entry.name not in ("common", "mcf_la", "admt_acdc"):
                (dependencies / entry.name).symlink_to(entry)
        (self.site_packages / "dependencies.pth").write_text(str(dependencies))
        self.run("python", "-c", "import importlib.util; assert not importlib.util.find_spec('semiseg')")

    def run(self, program, *arguments, cwd=None):
        """Run one of its programs, by default in a directory with no code, and return what it printed."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["TMPDIR"] = str(self.root)
        command = [str(argument) for argument in (self.scripts / program, *arguments)]
        result = subprocess.run(command, cwd=cwd or self.root, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run_bundle(self, bundle, config, *arguments):
        path = bundle / "configs" / f"{config}.yaml"
        return self.run("python", "-m", "monai.bundle", "run", "--config_file", path, *arguments)
