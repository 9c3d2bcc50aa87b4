"""Keeps the listings of docs/fusion.md true."""

import re
import runpy

from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "fusion.md"


def test_each_listing_is_what_the_pipeline_prints_at_that_point(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(PAGE)[:2]))
    after = runpy.run_path(str(tmp_path / "page.py"))["after"]
    listings = re.findall(r"^After `([\w-]+)`.*?^```mlir\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    assert len(listings) == PAGE.read_text().count("```mlir") == 4
    for name, listing in listings:
        lines = (".*".join(map(re.escape, line.strip().split("…"))) for line in listing.splitlines())
        assert re.search(r"\n\s*".join(lines) + r"\n\s*func.return", after[name]), after[name]
