"""Gives this distribution the code of `ringloom`, which lies outside its folder."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedCode(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source archive has its own copy.
        root = Path(self.root) if (Path(self.root) / "src").is_dir() else Path(self.root).parents[1]
        is_wheel = self.target_name == "wheel"
        build_data["force_include"][str(root / "src" / "ringloom")] = "ringloom" if is_wheel else "src/ringloom"
        build_data["force_include"][str(root / "LICENSE")] = "ringloom/LICENSE" if is_wheel else "LICENSE"
