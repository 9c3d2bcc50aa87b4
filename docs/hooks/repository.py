"""A MkDocs hook that brings into the site each file outside docs/ that a page links to.

Pages are written for the repository. On the site the README is the first page, a link to a module of the package leads
to its docstring, and any other file gets a page that shows it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
MODULES = "reference/modules.md"
_LOCAL_LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#\s]+)(?=[)#])")


def _targets(path, text):
    """Maps each local link of the page at `path` to the file that it means. Both paths start at the root."""
    return {
        link: posixpath.normpath(f"{posixpath.dirname(path)}/{link}".lstrip("/")) for link in _LOCAL_LINK.findall(text)
    }


def _module(path):
    return path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _address(path):
    """Where the site shows a file of the repository."""
    if path.startswith("src/"):
        return f"{MODULES}#{_module(path)}"
    if path.endswith(".md"):
        return "index.md" if path == "README.md" else path.removeprefix("docs/")
    return f"repository/{path}.md"


def _with_site_links(path, text):
    targets = _targets(path, text)
    return _LOCAL_LINK.sub(lambda link: _address(targets[link[0]]), text)


def on_files(files, config):
    pages = {
        page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
    }
    for path, text in pages.items():
        if written := files.get_file_from_path(_address(path)):
            files.remove(written)
        files.append(File.generated(config, _address(path), content=_with_site_links(path, text)))

    modules = ["# Methods and formats", "These docstrings describe how ringloom works. The modules are not public."]
    for path in sorted({target for page in pages.items() for target in _targets(*page).values()}):
        if path.startswith("src/"):
            modules.append(f"::: {_module(path)}\n    options: {{members: false}}")
        elif not path.endswith(".md"):
            language = "python" if path.endswith(".py") else "text"
            listing = f"# {path}\n\n````{language}\n{(ROOT / path).read_text('utf-8')}````"
            files.append(File.generated(config, _address(path), content=listing, inclusion=InclusionLevel.NOT_IN_NAV))
    files.append(File.generated(config, MODULES, content="\n\n".join(modules)))
    return files
