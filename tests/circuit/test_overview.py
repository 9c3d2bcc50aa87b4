import pandas as pd
import pytest
import torch
from torch import nn

import ringloom as rl

HOSTILE = "<img src=x onerror=alert(1)>$x"


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(13)]
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Sequential(*blocks))
    return rl.build(model, torch.zeros(1, 4), calibration=torch.randn(64, 4), tolerance=0.1, security=None)


def test_a_long_report_is_grouped_with_the_dearest_first(deep):
    report = deep.report()
    lines = str(report).splitlines()
    assert len(lines) < 30 and len(report.layers) > 24
    groups = [line for line in lines if line.startswith(HOSTILE)]
    shares = [int(line.split()[-1].rstrip("%")) for line in groups]
    assert any("×" in line for line in groups) and shares == sorted(shares, reverse=True)
    assert sum(line.startswith("Dearest: ") for line in lines) == 1


def test_the_plot_shows_time_and_memory(deep):
    report = deep.report()
    (figure := report.plot()).draw_without_rendering()
    assert [bar.get_height() for bar in figure.axes[2].patches] == [layer.seconds for layer in report.layers]
    assert 0 < max(figure.axes[3].lines[0].get_ydata()) * 1e6 < report.memory_bytes


def test_a_notebook_shows_names_as_text(deep):
    table = pd.DataFrame({HOSTILE: [0.0, 1.0], "kind": pd.Categorical([HOSTILE, "plain"])})
    interface = rl.build(lambda x: x.sum(1), table, calibration=table, security=None).interface
    for shown in (deep.report(), deep.check(torch.zeros(1, 4)), interface):
        page = shown._repr_html_()
        assert "<table>" in page and "&lt;img src=x" in page and "<img" not in page
