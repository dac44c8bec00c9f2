"""One name everywhere, hyperparameters as the dashboards read them, and images."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from PIL import Image
from tensorboard.plugins.hparams import metadata

from lightmeter.callbacks import MetricReport, RunKeeper, RunRecorder
from lightmeter.loggers import TensorBoardLogger
from lightmeter.loggers.images import as_picture
from lightmeter.loggers.mlflow.artifacts import image_files
from tests.callbacks import toys
from tests.loggers.support import Counter, accumulator, curve, history, line, runs_in, trainer


def folders(path):
    return sorted(each.name for each in Path(path).iterdir())


def test_one_name_in_both_trackers_the_report_and_the_folders(make_logger, client, experiment):
    for _ in range(2):
        loggers = make_logger(), TensorBoardLogger("board", "it")
        callbacks = toys.monitor(), MetricReport(max_figures=0), RunRecorder()
        run = toys.trainer(*callbacks, logger=loggers, enable_checkpointing=True)
        run.fit(toys.Echo(), toys.loader(toys.rows(8)), toys.loader(toys.rows(8)))
    names = [run.info.run_name for run in runs_in(client, experiment)]
    assert names == folders("board/it") == folders(f"mlruns/{experiment}")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d_[\d-]{8}(-v2)?", names[1])
    assert names[1] in Path("board/it", names[1], "report.html").read_text("utf-8")
    assert folders(f"mlruns/{experiment}/{names[1]}") == ["checkpoints"]


def test_a_name_of_the_users_is_kept_and_is_harmless_as_a_folder(make_logger, client, experiment):
    for _ in range(2):
        loggers = (
            make_logger(run_name="../a/b", save_dir="all"),
            TensorBoardLogger("all", experiment),
        )
        trainer(loggers, 1, [RunRecorder()]).fit(Counter())
    assert [run.info.run_name for run in runs_in(client, experiment)] == ["../a/b"] * 2
    assert folders(f"all/{experiment}") == ["_a_b", "_a_b-v2"]


@pytest.mark.parametrize("first", [RunRecorder, RunKeeper], ids=["named", "numbered"])
def test_a_resumed_run_keeps_its_name(make_logger, client, experiment, first):
    def fit(callback, epochs, name=None, **options):
        loggers, keep = (
            (make_logger(run_name=name), TensorBoardLogger("board", "it")),
            ModelCheckpoint(),
        )
        trainer(loggers, epochs, [callback, keep]).fit(Counter(), **options)
        return keep.best_model_path

    earlier = fit(first(), 1)
    before = runs_in(client, experiment)[0].info.run_name, folders("board/it")
    later = fit(RunRecorder(), 2, "another", ckpt_path=earlier)
    (run,) = runs_in(client, experiment)
    assert (run.info.run_name, folders("board/it")) == before
    assert (Path(later).parent, len(folders(f"mlruns/{experiment}"))) == (Path(earlier).parent, 1)
    assert history(client, run.info.run_id) == curve(f"board/it/{before[1][0]}") == line(range(10))


class WithHyperparameters(Counter):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_the_hparams_tab_has_the_config_and_the_modules_own(stage):
    board = TensorBoardLogger("board")
    getattr(trainer(board, 1, [RunRecorder({"model": {"lr": 0.1}})]), stage)(WithHyperparameters())
    found = accumulator(board.log_dir).PluginTagToContent(metadata.PLUGIN_NAME)
    start = metadata.parse_session_start_info_plugin_data(found[metadata.SESSION_START_INFO_TAG])
    assert set(start.hparams) == {"width", "model/lr"}
    assert metadata.EXPERIMENT_TAG not in found  # One run's would set the columns for all.


def test_the_templates_unresolved_config_under_the_compose_api(make_logger, client, monkeypatch):
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("ROOT_OF_IT", str(Path.cwd()))
    Path("config.yaml").write_text("""
paths: {data_dir: '${oc.env:ROOT_OF_IT}/data', out: '${hydra:runtime.output_dir}'}
data: {data_dir: '${paths.data_dir}', folders: ['${paths.data_dir}', b], size: '${size}'}
size: 3
""")
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        config = compose("config", return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    logger = make_logger()
    logger.log_hyperparams({"data": OmegaConf.to_container(config)["data"]})
    trainer(logger, 1, [RunRecorder()]).fit(Counter())
    params = client.get_run(logger.run_id).data.params
    assert {key: value for key, value in params.items() if key.startswith("data/")} == {
        "data/data_dir": "$ROOT_OF_IT/data",
        "data/folders": "['$ROOT_OF_IT/data', 'b']",
        "data/size": "3",
    }


PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3) * 2


@pytest.mark.parametrize(
    "image",
    [
        PIXELS,
        PIXELS.astype(np.int64).tolist(),
        PIXELS.transpose(2, 0, 1) / 255,
        torch.from_numpy(PIXELS),
        (torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255).requires_grad_(),
        Image.fromarray(PIXELS),
    ],
    ids=lambda image: type(image).__name__,
)
def test_an_image_in_any_form(image):
    assert np.array_equal(as_picture(image), PIXELS)


def test_images_that_need_scaling_or_cannot_be_read():
    for values in [-2.0, np.nan, 0, 2], [0, 0, 500, 1000], [0, 0, 0.5, np.inf]:
        assert np.asarray(as_picture([values]))[0, :, 0].tolist() == [0, 0, 128, 255]
    assert np.asarray(as_picture(torch.eye(2).long())).max() == 255
    assert np.asarray(as_picture([[-1e-4, 1e-4]]))[0, :, 0].tolist() == [0, 255]
    opaque = np.dstack([PIXELS - 100.0, np.ones((5, 6))])
    assert np.asarray(as_picture(opaque))[..., 3].min() == 255
    assert len(dict(image_files("thin", np.zeros((1, 4000)), 0))) == 2
    assert as_picture(Figure((2, 1), 50)).size == (100, 50)
    with pytest.raises(ValueError, match="one by one"):
        as_picture(torch.zeros(8, 3, 5, 5))


def test_images_are_stored_as_each_tracker_stores_its_own(make_logger, client):
    loggers = make_logger(), TensorBoardLogger("board")
    for logger in loggers:
        for step in (0, 7):
            logger.log_image("val/samples", PIXELS + step, step)
        logger.finalize("success")
    run_id = loggers[0].run_id
    ours = sorted(each.path for each in client.list_artifacts(run_id, "images"))
    assert np.array_equal(Image.open(client.download_artifacts(run_id, ours[-1])), PIXELS + 7)
    assert client.get_run(run_id).data.tags["mlflow.loggedImages"] == "True"
    assert [re.sub(r"\d{13}\+[\w-]{36}", "...", path) for path in ours] == [
        f"images/val~samples+step+{step}+timestamp+...{end}"
        for step in (0, 7)
        for end in ("+compressed.webp", ".png")
    ]
    events = accumulator(loggers[1].log_dir).Tensors("val/samples")
    assert [event.step for event in events] == [0, 7]
    assert np.array_equal(Image.open(io.BytesIO(events[1].tensor_proto.string_val[2])), PIXELS + 7)
