"""The report in real trainers, trackers and a browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import sklearn.metrics as sk
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightmeter.callbacks import BestMetrics, MetricMonitor, MetricReport
from lightmeter.callbacks.report import drawing
from lightmeter.loggers import MLflowLogger, TensorBoardLogger
from tests.callbacks import toys
from tests.callbacks.report import support

NAMES = ["<img src=x>", "$x^$ _y", "猫/../قطة"]


def best_at_epoch_1(module, outputs, batch, batch_idx):
    wrong = outputs["preds"].roll(1, 1)
    return outputs if module.current_epoch == 1 else outputs | {"preds": wrong}


def fit(report, *callbacks, epochs, ckpt_path=None, **options):
    trainer = toys.trainer(report, toys.monitor(), *callbacks, max_epochs=epochs, **options)
    data = toys.loader(toys.rows(41))
    trainer.fit(toys.Echo(best_at_epoch_1), data, data, ckpt_path=ckpt_path)
    return trainer


def true_matrix():
    logits, labels = toys.rows(41)
    return [sk.confusion_matrix(labels, logits.argmax(1)).tolist()]


def text_of(report):
    return Path(report.path).read_text("utf-8")


def test_the_best_epoch_survives_a_resume():
    saver, first, second = ModelCheckpoint("saved"), MetricReport(), MetricReport()
    fit(first, BestMetrics("val/f1"), saver, epochs=3)
    torch.load(saver.best_model_path, weights_only=True)
    fit(second, BestMetrics("val/f1"), epochs=4, ckpt_path=saver.best_model_path)
    (findings,) = second.findings("fit")
    assert support.charts(findings)["confusion"]["data"] == true_matrix()
    assert "Best validation epoch" in text_of(second)
    assert "Epoch 1," in text_of(second)
    assert second.path == first.path


def test_testing_an_early_checkpoint_keeps_the_best_epoch():
    report, saver = MetricReport(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = fit(report, BestMetrics("val/f1"), saver, epochs=2)
    trainer.test(toys.Echo(), toys.loader(toys.rows(9)), "saved/epoch=0.ckpt", verbose=False)
    page = text_of(report)
    assert page.index("The checkpoint epoch=0.ckpt.") < page.index("Epoch 1,")
    assert page.count("Confusion matrix</b>") == 2


def test_nothing_is_drawn_until_training_is_over(monkeypatch):
    events, draw = [], drawing.draw
    monkeypatch.setattr(drawing, "draw", lambda *args: events.append("draw") or draw(*args))

    class Clock(Callback):
        def on_train_end(self, trainer, module):
            events.append("end")

    report = MetricReport()
    fit(report, Clock(), epochs=3)
    assert events == ["end", *["draw"] * 3]  # the matrix, and two learning curves
    assert "Last validation epoch" in text_of(report)
    assert "Epoch 2," in text_of(report)


def test_monitors_and_dataloaders_share_one_page():
    report, data = MetricReport(max_figures=3), toys.loader(toys.rows(9))
    trainer = toys.trainer(toys.monitor(), report, toys.monitor(prefix="ema"), logger=False)
    trainer.validate(toys.Echo(), {"clean": data, "noisy": data}, verbose=False)
    stems = ["val/clean", "val/noisy", "ema/val/clean", "ema/val/noisy"]
    assert re.findall("<h2>Validation: (.*)</h2>", text_of(report)) == stems
    assert text_of(report).count("<svg") == 3
    assert text_of(report).count("Charts left out: 1.") == 1


def test_both_trackers_get_the_figures_and_mlflow_opens_the_table(recwarn):
    logits, labels = toys.rows(41)
    loggers = [MLflowLogger(), TensorBoardLogger("board")]
    monitor = MetricMonitor(
        heads={"pet kind?": ["categorical_accuracy"]}, classes={"pet kind?": NAMES}
    )
    data = support.batches(8, preds={"pet kind?": logits}, targets={"pet kind?": labels})
    _, report = support.run(monitor, data, loggers, max_figures=9)
    client, run_id = MlflowClient(loggers[0].tracking_uri), loggers[0].run_id
    root = Path(client.download_artifacts(run_id, "", str(Path.cwd())))
    assert (root / "report.html").read_text("utf-8") == text_of(report)
    (figure,) = root.glob("test/*/confusion.png")
    assert figure.read_bytes().startswith(b"\x89PNG")
    folder = figure.parent.relative_to(root).as_posix()
    experiment = client.get_run(run_id).info.experiment_id
    table = client.load_table(experiment, f"{folder}/by_class.json", [run_id])
    counts = zip(NAMES, labels.bincount().tolist(), strict=True)
    assert dict(zip(table["class"], table["support"], strict=True)) == dict(counts)
    images = EventAccumulator(loggers[1].log_dir).Reload().Tags()["images"]
    assert images == [f"figures/{folder}/confusion"]
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_a_folder_that_cannot_be_written_costs_only_the_report(caplog):
    Path("taken").touch()
    report = MetricReport(dirpath="taken", max_figures=0)
    assert fit(report, epochs=1).state.finished
    assert report.path is None
    assert "could not finish its report" in caplog.text
    caplog.clear()


def test_wrong_options_name_the_cure():
    with pytest.raises(TypeError, match="Did you mean 'max_figures'"):
        MetricReport(max_figure=3)
    with pytest.raises(ValueError, match="Take 'train' out"):
        MetricReport("train")
    with pytest.raises(ValueError, match="needs a MetricMonitor"):
        toys.trainer(MetricReport()).test(toys.Echo(), toys.loader(toys.rows(9)))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_figures_and_names_as_text(tmp_path):
    logits, labels = toys.rows(41)
    data = support.batches(8, preds=logits, targets=labels)
    _, report = support.run(toys.monitor(classes=NAMES), data, from_logits=True, max_figures=9)
    # The page runs no script, so another one looks at it from outside.
    Path("viewer.html").write_text(
        f"""<meta charset="utf-8"><iframe srcdoc="{html.escape(text_of(report))}"
        width=1200 onload='
        const all = (what) => [...this.contentDocument.querySelectorAll(what)];
        const shown = (what) => all(what).filter((each) => each.getBoundingClientRect().width > 0);
        const texts = (what) => shown(what).map((each) => each.textContent);
        document.body.textContent = JSON.stringify({{
            widths: all("svg").map((each) => each.getBoundingClientRect().width),
            drawn: texts("svg text"), listed: texts("details tbody th"),
            foreign: all("img, script, link, [src]").length }})'></iframe>""",
        "utf-8",
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "viewer.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert len(seen["widths"]) == 4
    assert min(seen["widths"]) >= 250
    assert sorted(seen["listed"][:-20]) == sorted(NAMES)  # and then the worst rows
    assert [sum(name in text for text in seen["drawn"]) for name in NAMES] == [
        3
    ] * 3  # an axis, two legends
    assert seen["foreign"] == 0
