import pytest
import yaml


def test_the_settings_are_printed_and_nothing_is_run(cli, tmp_path):
    done = cli("train", "absent.csv", "--target", "y", "model=pls", "model.components=4", "--show-config")
    assert yaml.safe_load(done.out)["model"]["components"] == 4
    assert yaml.safe_load(cli("blup", "seed=3", "--show-config").out)["seed"] == 3
    assert "Did you mean" in cli("train", "--show-config", "model=pls", "model.component=4").err
    done = cli("benchmark", "--model", "kernel_ridge", "model.alpha=1,2", "--show-config")
    kernel, pls = (config["sweep"]["params"] for config in yaml.safe_load_all(done.out))
    assert kernel == [*pls, "model.alpha=1,2"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "cure"), [("--multirun", "hsinet sweep"), ("-m", "hsinet sweep"), ("--cfg", "--show-config")]
)
def test_hydras_flags_point_to_ours(cli, flag, cure):
    done = cli("train", "t.csv", flag, "model=pls,mlp")
    assert done.status == 2
    assert cure in done.err
