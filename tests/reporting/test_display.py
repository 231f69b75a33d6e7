"""Summaries, plots and HTML reports."""

import io
import pickle
import re
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import regdsl as rd
from regdsl.reporting.names import format_label
from regdsl.reporting.outline import Layout, Outline
from regdsl.reporting.summary import render_summary

MARKUP = ["<script>alert(1)</script>", "[bold red]x[/]", r"$\nonsense{$", "_{{ 7 * 7 }}", "bell\x1b[2J\n"]
rng = np.random.default_rng(0)
X = rng.standard_normal((50, 12))
y = X @ np.repeat([2.0, 0.0, -1.0], 4) + 0.1 * rng.standard_normal(50)
Y = X @ rng.standard_normal((12, 2)) @ rng.standard_normal((2, 5)) + 0.1 * rng.standard_normal((50, 5))


def fit_spec(lines, X=X, y=y, **options):
    return rd.fit(rd.parse(lines.replace("; ", "\n")), X, y, solver="native", **options)


def get_images(figure):
    return [image.get_array() for panel in figure.axes for image in panel.images]


@pytest.fixture(scope="module")
def markup_fit():
    frames = pd.DataFrame(X[:, :5], columns=MARKUP), pd.DataFrame(Y, columns=MARKUP)
    return fit_spec("loss squared; penalty tune(0.01, 0.1) * matrix_normal(sparse=true); option folds=2", *frames)


@pytest.mark.parametrize(
    ("penalty", "formula"),
    [
        ("0.5 * l1", "0.5 · ‖w‖₁"),
        ("lam * compress(P)", "0.25 · ‖P·w‖₁"),
        ("2 * compress(norm=l2, P=diff(order=2))", "2 · ½‖diff(order=2)·w‖²"),
        ("2 * compress(P, group(3))", "2 · Σₖ √(size of k)·‖(P·w)ₖ‖₂  with g = 3"),
        ("2 * total_variation(2, 3)", "2 · Σ over pixels of ‖∇w‖  with sizes = 2 × 3"),
        ("2 * l1(weights=c)", "2 · ‖w‖₁  with weights = c"),
        ("2 * T", "2 · ½‖w‖²"),
        ("2 * custom_term(lam)", "2 · custom_term(0.25)"),
    ],
)
def test_penalty_is_formatted_as_formula(penalty, formula):
    assert Outline(f"lam = 0.25\nT = l2\nloss squared\npenalty {penalty}").penalties == [formula]


def test_summary_reports_objective_and_solution():
    fit = fit_spec("P = diff(12); loss huber(2); penalty tune(0.2, 50) * compress(P, l1); require bounds(-5, 5)")
    text = repr(fit)
    step_count = np.count_nonzero(np.diff(fit.coef))
    for part in "huber(y − f; 2)", "+ 0.2 · ‖P·w‖₁", "P = diff(12)", "bounds(-5, 5)", "compress = 0.2", fit.solver:
        assert part in text
    assert f"{step_count} of 11 in P·w" in text
    assert re.search(r"strongest +x(\d+)", text)[1] == str((np.abs(fit.coef) * X.std(axis=0)).argmax())
    assert "last convex step" not in text


def test_summary_lists_classes_and_tasks():
    fit = fit_spec("loss logistic; penalty 0.1 * l2", y=np.where(y > 0, "well", "ill"), task=["north", "south"] * 25)
    assert "ill (y = −1), well (y = +1)" in fit.summary()
    assert re.search("tasks +north, south", fit.summary())


def test_summary_reports_learned_structure_and_failures(markup_fit):
    assert "last convex step" in markup_fit.summary()
    unconverged_summary = replace(markup_fit, converged=False, gap=None, notes=("newton failed",)).summary()
    assert "NOT converged" in unconverged_summary
    assert "newton failed" in unconverged_summary


def test_loaded_model_has_same_summary(tmp_path):
    fit = rd.fit(rd.parse("loss squared\npenalty 0.1 * compress(P)", P=np.eye(12)), X, y, solver="native")
    fit.save(tmp_path / "model")
    assert rd.load(tmp_path / "model").summary() == fit.summary()


def test_terminal_summary_escapes_markup(markup_fit):
    console = Console(file=io.StringIO(), width=300)
    console.print(render_summary(markup_fit))
    for text in console.file.getvalue(), markup_fit.summary():
        assert all(name in text for name in MARKUP[:4])
        assert "\x1b" not in text


@given(st.text(max_size=150))
def test_label_is_short_and_printable(name):
    assert format_label(name, 30).isprintable()
    assert len(format_label(name, 30)) <= 30


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_markup(markup_fit, tmp_path):
    markup_fit.report(tmp_path / "report.html")
    page = PageParser((tmp_path / "report.html").read_text(encoding="utf-8"))
    for document in page, PageParser(markup_fit._repr_html_()):
        assert "script" not in document.tags
        assert all(name in document.text for name in MARKUP[:4])
    assert len(page.urls) == 8  # importance, effects, coefficients, tuning, two covariances and two graphs
    plots = [b64decode(url.removeprefix("data:image/svg+xml;base64,")) for url in page.urls]
    texts = [set(ElementTree.fromstring(plot).itertext()) for plot in plots]
    assert sum(set(MARKUP[1:4]) <= text for text in texts) == 7


def test_report_to_missing_directory_raises(tmp_path):
    with pytest.raises(rd.Error, match="cannot write"):
        fit_spec("loss squared; kernel rbf; penalty 0.1 * l2").report(tmp_path / "missing" / "report.html")


@pytest.mark.parametrize(
    ("operator", "layout"),
    [
        ("diff(order=2)", Layout((12,))),
        ("dct(m, 4)", Layout((3, 4))),
        ('wavelet("haar", 2, 6)', Layout((2, 6))),
        ("stack(identity, grid(4, 3))", Layout((4, 3))),
        ("blocks(m, smooth)", Layout((3, 4), has_channels=True)),
        ("blocks(diff(6), diff(6))", Layout((2, 6), has_channels=True)),
        ("blocks(diff(5), diff(7))", Layout((12,))),
        ("blocks(2, grid(2, 3))", Layout((2, 2, 3), has_channels=True)),
        ("P", None),
    ],
)
def test_layout_is_inferred_from_operator(operator, layout):
    assert Outline(f"m = 3\nloss squared\npenalty 1 * compress({operator})").infer_layout(12) == layout


def test_coefficients_are_plotted_in_their_layout():
    signal_fit = fit_spec("loss squared; penalty 0.1 * compress(diff)")
    np.testing.assert_array_equal(signal_fit.plot().axes[0].lines[0].get_ydata(), signal_fit.coef)
    np.testing.assert_array_equal(get_images(signal_fit.plot(shape=(2, 6))), signal_fit.coef.reshape(1, 2, 6))
    image_fit = fit_spec("loss squared; penalty 0.1 * compress(dct(3, 4))", y=Y)
    np.testing.assert_array_equal(get_images(image_fit.plot()), image_fit.coef.reshape(5, 3, 4))
    np.testing.assert_array_equal(get_images(image_fit.plot("Pw")), image_fit.structure["Pw"].reshape(5, 3, 4))


def test_unordered_features_are_plotted_by_magnitude():
    fit = fit_spec("loss squared; penalty 0.2 * l1")
    bars = [bar.get_width() for bar in fit.plot().axes[0].patches]
    assert bars == sorted(fit.coef[fit.coef != 0], key=abs, reverse=True)


@pytest.mark.parametrize("lines", ["loss squared; penalty 1e6 * l1", "loss squared; penalty 1e6 * compress(dct(3, 4))"])
def test_zero_model_has_summary_and_plot(lines):
    fit = fit_spec(lines)
    assert "0 of 12 in w" in fit.summary()
    assert fit.plot()._repr_png_().startswith(b"\x89PNG")


def test_validation_plot_shows_scores():
    fit = fit_spec("loss squared; penalty tune(1, 0, 0.1) * l1")
    curve = fit.cv["l1"]
    points = fit.plot("cv").axes[0].lines[0].get_xydata()
    assert sorted(zip(curve.values, curve.scores, strict=True)) == list(map(tuple, points))


@pytest.mark.parametrize("highest", [0.02, 0.1, 0.4, 5])
def test_validation_tick_labels_do_not_overlap(highest):
    plot = fit_spec(f"loss squared; penalty tune(0.01, {highest}) * l1").plot("cv")
    plot.draw_without_rendering()
    boxes = [text.get_window_extent() for text in plot.axes[0].get_xticklabels(which="both") if text.get_text()]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_large_covariance_is_plotted_in_part():
    wide = np.random.default_rng(1).standard_normal((50, 3000))
    fit = fit_spec("loss squared; penalty 0.1 * matrix_normal", wide, Y)
    (part,) = get_images(fit.plot("feature_covariance"))
    np.testing.assert_allclose(np.sort(part.diagonal()), np.sort(fit.structure["feature_covariance"].diagonal())[-30:])


@pytest.mark.parametrize(("targets", "strengths"), [(y, None), (Y[:, :2], [0, 0.1, 1])])
def test_path_plot_labels_largest_coefficients(targets, strengths):
    frame = pd.DataFrame(X[:, :4], columns=MARKUP[:4])
    figure = rd.path(rd.parse("loss squared\npenalty l1"), frame, targets, strengths).plot()
    assert {text.get_text() for text in figure.axes[0].get_legend().get_texts()} == set(MARKUP[:4])
    assert pickle.loads(pickle.dumps(figure))._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("cv",), "nothing was tuned"), (("coeff",), "did you mean"), (("coef", (5, 5)), "12 features")],
)
def test_unavailable_plot_raises(arguments, message):
    with pytest.raises(rd.Error, match=message):
        fit_spec("loss squared; penalty 0.1 * l2").plot(*arguments)


def test_validation_plot_has_one_panel_per_hyperparameter():
    fit = fit_spec("loss squared; penalty project(pca(2))", X * np.geomspace(1, 300, 12))
    assert [panel.get_xlabel() for panel in fit.plot("cv").axes] == ["project", "project.shrink", "standardize"]


def test_summary_and_plots_avoid_slow_imports():
    script = """
import sys, regdsl.reporting.summary
assert not {"matplotlib", "jinja2", "networkx"} & set(sys.modules)
import regdsl.reporting.plots
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
